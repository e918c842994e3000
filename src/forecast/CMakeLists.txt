shardpress_layer(forecast USES run)
