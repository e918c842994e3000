shardpress_layer(cluster USES base LIBRARIES MPI::MPI_CXX)
