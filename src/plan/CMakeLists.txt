shardpress_layer(plan USES recipe calibrate stream)
