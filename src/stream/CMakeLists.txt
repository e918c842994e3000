shardpress_layer(stream USES methods)
