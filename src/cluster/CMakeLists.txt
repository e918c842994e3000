shardpress_layer(cluster SOURCES cluster.cpp host_memory.cpp partition.cpp USES base LIBRARIES MPI::MPI_CXX)
