shardpress_layer(checkpoint USES formats device)
