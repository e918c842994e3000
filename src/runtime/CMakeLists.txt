shardpress_layer(runtime USES checkpoint data)
