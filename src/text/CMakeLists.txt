shardpress_layer(text
  SOURCES added_tokens.cpp bpe.cpp data_format.cpp hdf5_ids.cpp json_array.cpp json_row.cpp
          merge_table.cpp normalizers.cpp oniguruma.cpp padding.cpp pattern.cpp pipeline.cpp
          pre_tokenizers.cpp samples.cpp selection.cpp sentence_piece.cpp stages.cpp text_reader.cpp tokenizer.cpp
          tokenizer_config.cpp tokenizer_file.cpp vocab_files.cpp
  USES base container
  LIBRARIES PkgConfig::SENTENCEPIECE)
