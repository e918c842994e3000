shardpress_layer(report USES plan)
