# The builds of scripts/sanitize.sh and scripts/fuzz.sh.

set(SHARDPRESS_INSTRUMENT OFF CACHE STRING "Build under AddressSanitizer and UBSan: OFF, TESTS or FUZZERS")
set_property(CACHE SHARDPRESS_INSTRUMENT PROPERTY STRINGS OFF TESTS FUZZERS)
if(NOT SHARDPRESS_INSTRUMENT)
  return()
endif()

set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
add_compile_options(${sanitizers} -g1)
add_link_options(${sanitizers})
add_compile_definitions(_GLIBCXX_ASSERTIONS)

if(SHARDPRESS_INSTRUMENT STREQUAL "TESTS")
  # Compiling takes far longer than the tests do. The flag comes last, to override a file's own -O3.
  string(APPEND CMAKE_CXX_COMPILE_OBJECT " -O0")
else()
  string(APPEND CMAKE_CXX_COMPILE_OBJECT " -O1")
  add_compile_options(-fsanitize=fuzzer-no-link)
  # A layer is linked whole, with the few calls into OpenMP that the fuzzers never reach.
  link_libraries(gomp)
endif()
