shardpress_layer(selftest USES run)
# The references need little speed, and there is much of them to compile.
target_compile_options(shardpress_selftest PRIVATE -O1)
