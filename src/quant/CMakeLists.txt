shardpress_layer(quant USES base)
