shardpress_layer(forward
  SOURCES attention_stage.cpp batch.cpp block.cpp block_reader.cpp budget.cpp checks.cpp
          dense_pass.cpp dispatch.cpp embedding.cpp evaluation.cpp footprint.cpp head.cpp mixture.cpp observers.cpp
          packing.cpp part_sums.cpp room.cpp routing.cpp sharding.cpp snapshot.cpp stream.cpp sweeper.cpp
  USES checkpoint text)
