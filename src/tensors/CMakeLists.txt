shardpress_layer(tensors USES io models quant)
set_source_files_properties(transpose_bytes.cpp PROPERTIES COMPILE_OPTIONS -O3)
