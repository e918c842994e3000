add_library(shardpress_options INTERFACE)
target_include_directories(shardpress_options INTERFACE ${PROJECT_SOURCE_DIR}/src
                                                        ${PROJECT_BINARY_DIR}/src)
# Without contraction, scalar code and every instruction set round alike. The next three flags
# change no result; they let loops with square roots and comparisons vectorize.
set(host_options
  -ffp-contract=off -fno-math-errno -fno-trapping-math -fopenmp-simd -fno-semantic-interposition
  -Wall -Wextra -Wpedantic -Wshadow -Wno-missing-field-initializers -Wno-subobject-linkage
  $<$<BOOL:${SHARDPRESS_WERROR}>:-Werror>)
target_compile_options(shardpress_options INTERFACE "$<$<COMPILE_LANGUAGE:CXX>:${host_options}>")

# shardpress_unity(TARGET): compiles the target's sources as one file, unless SHARDPRESS_UNITY is off.
# Most of a file's build time goes to templates that its neighbours instantiate too.
function(shardpress_unity target)
  set_target_properties(${target} PROPERTIES UNITY_BUILD ${SHARDPRESS_UNITY} UNITY_BUILD_BATCH_SIZE 0)
endfunction()

# shardpress_layer(NAME [SOURCES ...] [USES layers...] [LIBRARIES outside libraries...])
# Without SOURCES, the layer is every .cpp file under its folder, and any GENERATED ones.
function(shardpress_layer name)
  cmake_parse_arguments(LAYER "" "" "SOURCES;GENERATED;USES;LIBRARIES" ${ARGN})
  if(NOT LAYER_SOURCES)
    file(GLOB_RECURSE LAYER_SOURCES CONFIGURE_DEPENDS *.cpp)
  endif()
  add_library(shardpress_${name} STATIC ${LAYER_SOURCES} ${LAYER_GENERATED})
  list(TRANSFORM LAYER_USES PREPEND shardpress_)
  target_link_libraries(shardpress_${name} PUBLIC shardpress_options ${LAYER_USES}
                                           PRIVATE ${LAYER_LIBRARIES})
  shardpress_unity(shardpress_${name})
endfunction()
