# The table is compiled in, a literal to each of its lines.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS loaders.jsonl)
file(READ loaders.jsonl table)
string(STRIP "${table}" table)
string(REPLACE "\n" ")json\",\nR\"json(" ROWS "${table}")
configure_file(table_rows.cpp.in table_rows.cpp @ONLY)

shardpress_layer(engine GENERATED ${CMAKE_CURRENT_BINARY_DIR}/table_rows.cpp USES models)
