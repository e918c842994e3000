# The lower layers for the fuzzers, less the back ends and what only writes, which are slow to compile.

set(src ${PROJECT_SOURCE_DIR}/src)
file(GLOB sources CONFIGURE_DEPENDS ${src}/base/*.cpp ${src}/scheme/*.cpp ${src}/arch/*.cpp
     ${src}/container/*.cpp ${src}/checkpoint/*.cpp ${src}/text/*.cpp)
list(FILTER sources EXCLUDE REGEX
     "/(hdf5_writer|loader_names|output_config|shard_plan|shard_writer|side_files|paddle_writer|trtllm_writer|layouts)\\.cpp$")
add_library(fuzz_parsers STATIC ${sources} ${src}/device/transfer.cpp
            ${PROJECT_BINARY_DIR}/src/job/built_in.cpp)
target_link_libraries(fuzz_parsers
  PUBLIC shardpress_options fmt::fmt nlohmann_json::nlohmann_json
  PRIVATE PkgConfig::DEFLATE PkgConfig::HDF5 PkgConfig::PCRE2 PkgConfig::SENTENCEPIECE
          PkgConfig::UTF8PROC PkgConfig::XXHASH PkgConfig::ZLIB)
target_precompile_headers(fuzz_parsers PRIVATE <algorithm> <filesystem> <fmt/core.h> <functional> <map>)

add_library(fuzz_main OBJECT engine.cpp fuzz.cpp)
target_link_libraries(fuzz_main PUBLIC fuzz_parsers)
target_link_options(fuzz_main PUBLIC -fsanitize=fuzzer)
