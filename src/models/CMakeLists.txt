shardpress_layer(models USES base)
