# These files are compiled in, so that the program needs none beside it.
file(GLOB job_files CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/jobs/*.json)
set(launcher ${PROJECT_SOURCE_DIR}/slurm/launch.sh)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${job_files} report.css ${launcher})
file(READ ${launcher} LAUNCHER)
file(READ report.css STYLE)
foreach(job_file ${job_files})
  get_filename_component(name ${job_file} NAME_WLE)
  file(READ ${job_file} text)
  if(name STREQUAL "job.schema")
    set(SCHEMA "${text}")
  else()
    string(APPEND RECIPES "{\"${name}\", R\"json(${text})json\"},\n")
  endif()
endforeach()
configure_file(built_in.cpp.in built_in.cpp @ONLY)

shardpress_layer(job
  SOURCES ${CMAKE_CURRENT_BINARY_DIR}/built_in.cpp advice.cpp arrangement.cpp block_encoder.cpp
          block_steps.cpp block_walk.cpp calibration.cpp carried_files.cpp continued_job.cpp
          document.cpp
          expert_limits.cpp
          foreign_output.cpp format_options.cpp history.cpp html.cpp identity.cpp job.cpp job_text.cpp
          journal.cpp kept_files.cpp layer_choice.cpp method_keys.cpp output_folder.cpp
          output_tensors.cpp passes.cpp plan.cpp quantization_limits.cpp
          declaration.cpp engine_check.cpp output_traits.cpp
          report.cpp report_charts.cpp
          report_page.cpp resolve.cpp resumption.cpp run.cpp schema.cpp snapshots.cpp sparse_output.cpp
          source_guard.cpp unwalked_layers.cpp
  USES stream)
