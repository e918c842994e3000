shardpress_probe(model_probe cli model_probe.cpp)
shardpress_test(runtime activation_store_test.cpp chunked_scan_test.cpp waves_test.cpp)
