shardpress_probe(cost_probe cli cost_probe.cpp)
target_include_directories(cost_probe PRIVATE ${PROJECT_SOURCE_DIR}/tests)
