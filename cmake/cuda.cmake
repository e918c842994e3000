# Finds the CUDA Toolkit and NCCL, which only the CUDA module needs. If both are there, defines the
# targets shardpress_cuda_headers and NCCL.

set(SHARDPRESS_CUDA AUTO CACHE STRING "Build the CUDA module: AUTO (if a toolkit is found), ON or OFF")
set_property(CACHE SHARDPRESS_CUDA PROPERTY STRINGS AUTO ON OFF)
if(NOT SHARDPRESS_CUDA)
  return()
endif()

find_package(CUDAToolkit 12.0 QUIET)
if(CUDAToolkit_FOUND)
  find_path(NCCL_INCLUDE_DIR nccl.h HINTS ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_INCLUDE_DIRS}
            PATH_SUFFIXES include)
  find_library(NCCL_LIBRARY NAMES nccl libnccl.so.2
               HINTS ENV NCCL_ROOT ENV NCCL_HOME ${CUDAToolkit_LIBRARY_DIR} PATH_SUFFIXES lib)
endif()

if(NOT CUDAToolkit_FOUND OR NOT CUDAToolkit_NVCC_EXECUTABLE)
  set(cuda_lacks "the CUDA Toolkit, 12.0 or later; put nvcc on the PATH or set CUDAToolkit_ROOT")
elseif(NOT TARGET CUDA::cublas OR NOT TARGET CUDA::cusolver)
  set(cuda_lacks "cuBLAS and cuSOLVER; install the whole CUDA Toolkit")
elseif(NOT NCCL_INCLUDE_DIR OR NOT NCCL_LIBRARY)
  set(cuda_lacks "NCCL; install it, or set NCCL_ROOT")
endif()
if(cuda_lacks)
  if(NOT SHARDPRESS_CUDA STREQUAL "AUTO")
    message(FATAL_ERROR "The CUDA module needs ${cuda_lacks}")
  endif()
  message(STATUS "Building for the CPU only. The CUDA module needs ${cuda_lacks}")
  return()
endif()

# Machine code for Ampere, Ada, Hopper and Blackwell, and PTX for whatever follows.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  if(CUDAToolkit_VERSION VERSION_LESS 12.8)
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90)
  else()
    set(CMAKE_CUDA_ARCHITECTURES 80-real 90-real 100 120-real)
  endif()
endif()
if(NOT CMAKE_CUDA_COMPILER)
  set(CMAKE_CUDA_COMPILER ${CUDAToolkit_NVCC_EXECUTABLE} CACHE FILEPATH "The CUDA compiler")
endif()
if(NOT CMAKE_CUDA_COMPILER_LAUNCHER)
  set(CMAKE_CUDA_COMPILER_LAUNCHER ${CMAKE_CXX_COMPILER_LAUNCHER})
endif()
enable_language(CUDA)
# CMake before 3.25.2 does not know that nvcc has C++20.
set(CMAKE_CUDA20_STANDARD_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA20_EXTENSION_COMPILE_OPTION -std=c++20)
set(CMAKE_CUDA_STANDARD 20)
set(CMAKE_CUDA_FLAGS_RELEASE "-O2 -DNDEBUG")
set(CMAKE_CUDA_RUNTIME_LIBRARY Shared)

add_library(shardpress_cuda_headers INTERFACE)
target_include_directories(shardpress_cuda_headers SYSTEM INTERFACE ${CUDAToolkit_INCLUDE_DIRS}
                                                                    ${NCCL_INCLUDE_DIR})
add_library(NCCL UNKNOWN IMPORTED)
set_target_properties(NCCL PROPERTIES IMPORTED_LOCATION ${NCCL_LIBRARY})
