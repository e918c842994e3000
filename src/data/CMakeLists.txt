shardpress_layer(data USES io LIBRARIES PkgConfig::SENTENCEPIECE)
