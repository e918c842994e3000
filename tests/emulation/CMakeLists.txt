if(NOT TARGET shardpress_cuda_headers)
  add_test(NAME emulated COMMAND ${CMAKE_COMMAND} -E echo
                                 "Skipped: the emulation needs the CUDA Toolkit's and NCCL's headers")
  set_tests_properties(emulated PROPERTIES SKIP_REGULAR_EXPRESSION Skipped)
  return()
endif()

add_library(cuda_emulation SHARED
  core/allocation.cpp core/context.cpp core/crash.cpp core/region.cpp core/report.cpp
  core/scheduler.cpp core/settings.cpp
  kernel/fiber.cpp kernel/grid.cpp kernel/launch.cpp kernel/ptx.cpp kernel/shared_memory.cpp
  libraries/cublas.cpp libraries/cusolver.cpp libraries/exchange.cpp libraries/gemm.cpp
  libraries/communicator.cpp libraries/nccl.cpp
  runtime/copies.cpp runtime/devices.cpp runtime/errors.cpp runtime/memory.cpp runtime/streams.cpp)
shardpress_unity(cuda_emulation)
target_include_directories(cuda_emulation PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(cuda_emulation PUBLIC shardpress_cuda_headers
  PRIVATE shardpress_options fmt::fmt oneDNN MPI::MPI_CXX OpenMP::OpenMP_CXX ${CMAKE_DL_LIBS})
target_compile_options(cuda_emulation PRIVATE -fno-semantic-interposition)
# The library's signal handlers must outlive a module that is unloaded.
target_link_options(cuda_emulation PRIVATE LINKER:-z,nodelete LINKER:--no-undefined)
set_target_properties(cuda_emulation PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)

# shardpress_emulate(TARGET): builds the target's CUDA code for the host, against the stand-ins.
# Call it in the folder that defines the target, once the target has all its sources.
function(shardpress_emulate target)
  get_target_property(sources ${target} SOURCES)
  list(FILTER sources INCLUDE REGEX "\\.cu$")
  if(sources)
    set_source_files_properties(${sources} PROPERTIES LANGUAGE CXX)
  endif()
  # A GPU refuses the misaligned loads and stores that a CPU lets pass.
  target_compile_options(${target} PRIVATE
    "SHELL:-include ${CMAKE_CURRENT_FUNCTION_LIST_DIR}/kernel/builtins.h" -Wno-unknown-pragmas
    -fsanitize=alignment -fsanitize-undefined-trap-on-error)
  target_link_libraries(${target} PRIVATE cuda_emulation)
endfunction()

add_subdirectory(checks)
add_subdirectory(module)
