shardpress_layer(resume USES plan)
