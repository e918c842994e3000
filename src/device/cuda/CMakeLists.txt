# Compiled once, for the real module and for the one that the tests build on an emulated GPU.
add_library(shardpress_cuda_host OBJECT
  blas.cpp check.cpp cholesky.cpp cuda_backend.cpp deadline.cpp gpu.cpp memory.cpp nccl_links.cpp
  neighbours.cpp queue.cpp pinned_memory.cpp staged_links.cpp)
shardpress_unity(shardpress_cuda_host)
target_link_libraries(shardpress_cuda_host PUBLIC shardpress_processor shardpress_cuda_headers)
set_target_properties(shardpress_cuda_host PROPERTIES CXX_VISIBILITY_PRESET hidden)

add_library(shardpress_cuda MODULE attention.cu fused_attention.cu kernels.cu)
target_link_libraries(shardpress_cuda PRIVATE shardpress_cuda_host CUDA::cublas CUDA::cusolver NCCL)
target_link_options(shardpress_cuda PRIVATE LINKER:--no-undefined LINKER:--exclude-libs,ALL)
# Without fused multiply-adds, the kernels round as the CPU does.
target_compile_options(shardpress_cuda PRIVATE --fmad=false --expt-relaxed-constexpr
                       $<$<BOOL:${SHARDPRESS_WERROR}>:-Werror=all-warnings>)
set_target_properties(shardpress_cuda PROPERTIES
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib/shardpress CUDA_VISIBILITY_PRESET hidden)
