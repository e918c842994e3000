shardpress_layer(methods USES runtime)
