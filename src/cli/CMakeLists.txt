shardpress_layer(cli
  SOURCES arguments.cpp command.cpp compress.cpp describe.cpp eval.cpp help.cpp inspect.cpp
          plan.cpp selftest.cpp tools.cpp
  USES selftest tools forecast
  LIBRARIES CLI11::CLI11)
# Parsing arguments needs no speed, and optimizing CLI11 takes long.
set_source_files_properties(arguments.cpp PROPERTIES COMPILE_OPTIONS -O1)

add_executable(shardpress main.cpp)
target_link_libraries(shardpress PRIVATE shardpress_cli)
if(TARGET shardpress_cuda)
  add_dependencies(shardpress shardpress_cuda)
endif()
configure_file(${PROJECT_SOURCE_DIR}/scripts/to_ids.py ${PROJECT_BINARY_DIR}/bin/shardpress-ids COPYONLY)
file(GLOB helper_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/python/shardpress_ids/*.py)
foreach(file ${helper_files})
  get_filename_component(name ${file} NAME)
  configure_file(${file} ${PROJECT_BINARY_DIR}/lib/shardpress/shardpress_ids/${name} COPYONLY)
endforeach()

add_executable(make_manual make_manual.cpp)
target_link_libraries(make_manual PRIVATE shardpress_cli)
set_target_properties(make_manual PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR})
set(manual_files ${PROJECT_BINARY_DIR}/shardpress.1 ${PROJECT_BINARY_DIR}/shardpress.bash)
add_custom_command(OUTPUT ${manual_files} COMMAND make_manual ${manual_files} DEPENDS make_manual)
add_custom_target(shardpress_manual ALL DEPENDS ${manual_files})
