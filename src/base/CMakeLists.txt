shardpress_layer(base
  SOURCES checksum.cpp decoded_file.cpp dtype.cpp error.cpp fields.cpp file.cpp json.cpp log.cpp private_names.cpp
          json_scan.cpp limits.cpp regex.cpp strings.cpp unicode.cpp
  LIBRARIES PkgConfig::PCRE2 PkgConfig::UTF8PROC PkgConfig::XXHASH PkgConfig::ZLIB)
target_link_libraries(shardpress_base PUBLIC fmt::fmt nlohmann_json::nlohmann_json)
set_source_files_properties(dtype.cpp PROPERTIES COMPILE_OPTIONS -O3)
