find_package(GTest REQUIRED)

# Builds every program that ctest runs, except the checks of the CUDA emulation.
add_custom_target(unit_tests)

# shardpress_test(LAYER sources...): the unit tests of one layer, as one program.
function(shardpress_test layer)
  add_executable(${layer}_test ${ARGN})
  target_include_directories(${layer}_test PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${layer}_test PRIVATE shardpress_${layer} GTest::gmock GTest::gtest_main)
  set_target_properties(${layer}_test PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  # Test bodies need no speed, and optimizing GoogleTest's templates triples their build time.
  target_compile_options(${layer}_test PRIVATE -O0)
  shardpress_unity(${layer}_test)
  add_test(NAME ${layer} COMMAND ${layer}_test)
  add_dependencies(unit_tests ${layer}_test)
endfunction()

# shardpress_probe(NAME LAYER source): a program through which the interop tests look inside a layer.
function(shardpress_probe name layer source)
  add_executable(${name} ${source})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE shardpress_${layer})
  set_target_properties(${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
endfunction()

file(GLOB folders CONFIGURE_DEPENDS */CMakeLists.txt)
foreach(list_file ${folders})
  get_filename_component(folder ${list_file} DIRECTORY)
  add_subdirectory(${folder})
endforeach()
