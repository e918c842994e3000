shardpress_layer(cli
  SOURCES command.cpp compress.cpp convert.cpp diff.cpp eval.cpp inspect.cpp plan.cpp selftest.cpp
          strip.cpp verify.cpp
  USES selftest tools)

add_executable(shardpress main.cpp arguments.cpp)
target_link_libraries(shardpress PRIVATE shardpress_cli CLI11::CLI11)
if(TARGET shardpress_cuda)
  add_dependencies(shardpress shardpress_cuda)
endif()
# Parsing arguments needs no speed, and optimizing CLI11 takes long.
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O1)
