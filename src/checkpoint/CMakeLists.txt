shardpress_layer(checkpoint
  SOURCES bitmask.cpp checkpoint.cpp foreign_files.cpp layouts.cpp lazy_tensor.cpp loader_names.cpp locate.cpp
          expert_views.cpp fused_fp8.cpp
          logical_checkpoint.cpp model_tensors.cpp module_pattern.cpp needed_files.cpp open_checkpoint.cpp
          output_config.cpp paddle_codes.cpp paddle_reader.cpp paddle_writer.cpp
          quantization_config.cpp quantized_layout.cpp quantized_reading.cpp read_ledger.cpp
          shard_plan.cpp shard_writer.cpp side_files.cpp single_file.cpp stored_model.cpp
          transpose_bytes.cpp trtllm_config.cpp trtllm_layout.cpp trtllm_reader.cpp trtllm_writer.cpp
  USES engine container device)
set_source_files_properties(paddle_codes.cpp transpose_bytes.cpp
  PROPERTIES COMPILE_OPTIONS "-O3;-fno-trapping-math")
