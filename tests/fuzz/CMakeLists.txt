if(SHARDPRESS_INSTRUMENT STREQUAL "FUZZERS")
  include(parsers.cmake)
else()
  add_library(fuzz_main OBJECT fuzz.cpp replay.cpp)
  target_link_libraries(fuzz_main PUBLIC shardpress_base)
  # Only compiled, so that the linters see it.
  add_library(fuzz_engine OBJECT engine.cpp)
  target_link_libraries(fuzz_engine PRIVATE shardpress_base)
  target_include_directories(fuzz_engine PRIVATE ${PROJECT_SOURCE_DIR}/tests)
endif()
target_include_directories(fuzz_main PUBLIC ${PROJECT_SOURCE_DIR}/tests)

# shardpress_fuzzer(NAME LAYER sources...): NAME.cpp, with its seeds in seeds/NAME/. The sources are
# those of src/ that it needs beyond parsers.cmake's. An ordinary build makes it a test of its seeds.
function(shardpress_fuzzer name layer)
  add_executable(fuzz_${name} ${name}.cpp)
  set_target_properties(fuzz_${name} PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/test-bin)
  if(SHARDPRESS_INSTRUMENT STREQUAL "FUZZERS")
    list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/src/ OUTPUT_VARIABLE sources)
    target_sources(fuzz_${name} PRIVATE ${sources})
    target_link_libraries(fuzz_${name} PRIVATE fuzz_main)
    return()
  endif()
  target_link_libraries(fuzz_${name} PRIVATE fuzz_main shardpress_${layer})
  target_compile_options(fuzz_${name} PRIVATE -O0)
  add_test(NAME fuzz_${name} COMMAND fuzz_${name} ${CMAKE_CURRENT_SOURCE_DIR}/seeds/${name})
  add_dependencies(unit_tests fuzz_${name})
endfunction()

shardpress_fuzzer(safetensors container)
shardpress_fuzzer(checkpoint checkpoint)
shardpress_fuzzer(job job job/document.cpp job/format_options.cpp job/job.cpp job/job_text.cpp
  job/method_keys.cpp job/schema.cpp compress/method.cpp checkpoint/layouts.cpp
  checkpoint/paddle_writer.cpp checkpoint/trtllm_writer.cpp checkpoint/shard_plan.cpp
  checkpoint/output_config.cpp checkpoint/loader_names.cpp)
shardpress_fuzzer(samples text)
shardpress_fuzzer(tokenizer text)
shardpress_fuzzer(journal job job/history.cpp)
shardpress_fuzzer(torch checkpoint)
shardpress_fuzzer(pdparams checkpoint)
shardpress_fuzzer(mindspore checkpoint)
