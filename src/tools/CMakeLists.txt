shardpress_layer(tools USES run)
set_source_files_properties(inspect.cpp PROPERTIES COMPILE_OPTIONS -O3)
