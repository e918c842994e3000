shardpress_test(io hdf5_test.cpp record_log_test.cpp safetensors_test.cpp)
