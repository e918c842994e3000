shardpress_probe(model_probe cli model_probe.cpp)
shardpress_test(forward stream_test.cpp waves_test.cpp)
