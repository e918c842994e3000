shardpress_test(cluster host_memory_test.cpp partition_test.cpp)
