shardpress_layer(output USES checkpoint)
