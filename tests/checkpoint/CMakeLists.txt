shardpress_test(checkpoint damaged_model_test.cpp lazy_tensor_test.cpp
                module_pattern_test.cpp read_ledger_test.cpp shard_plan_test.cpp
                trtllm_layout_test.cpp)
