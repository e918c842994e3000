shardpress_test(methods codes_test.cpp gptq_test.cpp pruning_test.cpp rounding_test.cpp size_test.cpp)
shardpress_probe(block_probe cli block_probe.cpp)
