shardpress_test(base file_test.cpp float_bits_test.cpp json_test.cpp strings_test.cpp)
