shardpress_layer(io USES base LIBRARIES PkgConfig::HDF5 PkgConfig::DEFLATE)
