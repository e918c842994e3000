shardpress_layer(run USES resume report)
