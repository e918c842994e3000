shardpress_layer(output USES stream)
