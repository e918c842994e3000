shardpress_layer(stream
  SOURCES conversion.cpp converted.cpp converted_files.cpp expert_assembler.cpp exported_files.cpp masking.cpp
          shard_assembler.cpp streamed_compression.cpp work.cpp
  USES compress)
