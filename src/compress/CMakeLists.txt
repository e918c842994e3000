shardpress_layer(compress
  SOURCES allocation.cpp block_compressor.cpp block_kinds.cpp committed_block.cpp correction.cpp
          data_free.cpp descent.cpp expert_compressor.cpp factorization.cpp footprint.cpp gptq.cpp held_out.cpp
          joint_file.cpp method.cpp outcome.cpp output_error.cpp pruning.cpp rounding.cpp
          saved_statistics.cpp scale_search.cpp shared_cholesky.cpp site_compressor.cpp
          site_sweep.cpp smoothing.cpp smoothing_factors.cpp sparsegpt.cpp survey.cpp tiles.cpp
  USES forward)
