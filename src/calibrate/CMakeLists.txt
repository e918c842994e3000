shardpress_layer(calibrate USES methods)
