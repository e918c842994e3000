shardpress_test(data samples_test.cpp text_reader_test.cpp tokenizer_test.cpp)
shardpress_probe(text_probe data text_probe.cpp)
