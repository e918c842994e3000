shardpress_layer(formats USES tensors data engine device)
set_source_files_properties(paddle/paddle_codes.cpp PROPERTIES COMPILE_OPTIONS -O3)
