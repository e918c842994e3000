shardpress_layer(cluster
  SOURCES cluster.cpp host_memory.cpp launch.cpp partition.cpp stop.cpp watchdog.cpp
  USES base
  LIBRARIES MPI::MPI_CXX)
