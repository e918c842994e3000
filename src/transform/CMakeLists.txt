shardpress_layer(transform USES checkpoint)
