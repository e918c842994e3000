shardpress_test(container hdf5_test.cpp record_log_test.cpp safetensors_test.cpp)
