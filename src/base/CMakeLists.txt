shardpress_layer(base LIBRARIES PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH PkgConfig::YAML
                                PkgConfig::ZLIB PkgConfig::ZSTD ${CMAKE_DL_LIBS})
target_link_libraries(shardpress_base PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
