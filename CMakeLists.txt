cmake_minimum_required(VERSION 3.22)
project(shardpress VERSION 0.3.0 LANGUAGES CXX)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# The CUDA module is a shared object, and links the lower layers.
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)
# Only the arithmetic gains from -O3; it asks for that itself.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")

option(SHARDPRESS_WERROR "Treat compiler warnings as errors" OFF)
option(SHARDPRESS_UNITY "Compile each layer as one file, which is five times as fast" ON)

include(cmake/instrumentation.cmake)
include(cmake/dependencies.cmake)
include(cmake/cuda.cmake)
include(cmake/layers.cmake)

# From the bottom up: a layer links only layers that come before it.
foreach(layer base cluster quant models engine device io data tensors formats checkpoint transform runtime
              methods calibrate stream output recipe plan resume report run forecast tools selftest
              api cli)
  add_subdirectory(src/${layer})
endforeach()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

include(cmake/install.cmake)

option(BUILD_TESTING "Build the tests" ON)
add_subdirectory(benchmarks)
if(BUILD_TESTING)
  enable_testing()
  add_subdirectory(tests)
endif()
