# resolv is the part of the C library that decodes base64.
shardpress_layer(data USES io cluster LIBRARIES PkgConfig::SENTENCEPIECE resolv)
