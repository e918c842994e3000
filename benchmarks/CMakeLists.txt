add_executable(sgemm_rate sgemm_rate.cpp)
target_link_libraries(sgemm_rate PRIVATE shardpress_options oneDNN)
set_target_properties(sgemm_rate PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bench-bin
                                            EXCLUDE_FROM_ALL $<NOT:$<BOOL:${BUILD_TESTING}>>)
