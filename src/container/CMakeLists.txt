shardpress_layer(container
  SOURCES hdf5_library.cpp hdf5_reader.cpp hdf5_writer.cpp record_log.cpp safetensors.cpp
  USES base
  LIBRARIES PkgConfig::HDF5)
