# The CUDA module's own sources and objects, on the emulated GPU.
get_target_property(sources shardpress_cuda SOURCES)
list(TRANSFORM sources PREPEND ${PROJECT_SOURCE_DIR}/src/device/cuda/)
add_library(shardpress_cuda_emulated MODULE ${sources})
target_link_libraries(shardpress_cuda_emulated PRIVATE shardpress_cuda_host)
target_link_options(shardpress_cuda_emulated PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL
                    LINKER:--wrap=madvise)
set_target_properties(shardpress_cuda_emulated PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin CXX_VISIBILITY_PRESET hidden)
shardpress_emulate(shardpress_cuda_emulated)

add_library(shardpress_cuda_counting MODULE counting.cpp)
target_link_libraries(shardpress_cuda_counting PRIVATE shardpress_processor cuda_emulation ${CMAKE_DL_LIBS})
target_compile_definitions(shardpress_cuda_counting PRIVATE
  EMULATED_MODULE="$<TARGET_FILE:shardpress_cuda_emulated>")
target_link_options(shardpress_cuda_counting PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
set_target_properties(shardpress_cuda_counting PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin CXX_VISIBILITY_PRESET hidden)
add_dependencies(shardpress_cuda_counting shardpress_cuda_emulated)

# The unit tests that take a device. Without a GPU, the real module's runs are skipped.
foreach(layer device runtime methods)
  add_test(NAME emulated_${layer} COMMAND ${layer}_test)
  set_tests_properties(emulated_${layer} PROPERTIES ENVIRONMENT
    "SHARDPRESS_TEST_DEVICE=cuda;SHARDPRESS_TEST_REQUIRE_DEVICE=1;SHARDPRESS_CUDA_MODULE=$<TARGET_FILE:shardpress_cuda_emulated>")
  add_test(NAME gpu_${layer} COMMAND ${layer}_test)
  set_tests_properties(gpu_${layer} PROPERTIES ENVIRONMENT SHARDPRESS_TEST_DEVICE=cuda
                                               SKIP_REGULAR_EXPRESSION "\\[  SKIPPED \\]")
endforeach()
