# Not a layer like the others: what links it sees include/ and MPI, and none of src/, its flags or
# its libraries.
if(PROJECT_IS_TOP_LEVEL)
  add_library(shardpress_api SHARED job.cpp tensors.cpp)
else()
  add_library(shardpress_api STATIC job.cpp tensors.cpp)
endif()
add_library(shardpress::shardpress ALIAS shardpress_api)
target_include_directories(shardpress_api PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>
                                                 $<INSTALL_INTERFACE:include>)
target_compile_features(shardpress_api PUBLIC cxx_std_20)
target_link_libraries(shardpress_api PUBLIC MPI::MPI_CXX PRIVATE shardpress_tools OpenMP::OpenMP_CXX)
target_link_options(shardpress_api PRIVATE LINKER:--exclude-libs,ALL)
# Versions are compatible in source only, so each has its own name.
set_target_properties(shardpress_api PROPERTIES
  OUTPUT_NAME shardpress EXPORT_NAME shardpress SOVERSION ${PROJECT_VERSION}
  LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/lib)
