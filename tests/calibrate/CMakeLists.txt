shardpress_probe(cost_probe cli cost_probe.cpp)
