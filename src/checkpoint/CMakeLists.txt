shardpress_layer(checkpoint
  SOURCES bitmask.cpp checkpoint.cpp loader_names.cpp locate.cpp logical_checkpoint.cpp
          module_pattern.cpp output_config.cpp quantization_config.cpp quantized_layout.cpp
          quantized_reading.cpp read_ledger.cpp shard_plan.cpp shard_writer.cpp side_files.cpp
          stored_model.cpp
  USES arch container device)
