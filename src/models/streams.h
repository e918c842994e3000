// Hyper-connections: several residual streams, which are mixed around every sublayer.
#pragma once

#include "models/decoder.h"

namespace shardpress {

class Streams {
 public:
  /// Starts each stream as the embedding, and makes the decoder's sublayers write `kSublayerSum`.
  Streams(Decoder& decoder, const char* count_key);

  [[nodiscard]] Index count() const { return count_; }
  /// Appends the ops that go around the sites that `add_sites` appends.
  void add_sublayer(BlockSpec& block, ReadStreamsOp read,
                    const std::function<void()>& add_sites) const;

  /// DeepSeek's way to read them, by the tensors `stem` + "fn", "base" and "scale". At the end of
  /// the model nothing is written back.
  [[nodiscard]] ReadStreamsOp by_sinkhorn(const std::string& stem, bool writes = true) const;

  /// As `Decoder::add_prediction_block`. Each stream starts as the sum of the next token's
  /// embedding, through `names.projection`, and of itself through `of_streams`. `normed` is the
  /// size of the streams' norm.
  [[nodiscard]] BlockSpec* add_prediction_block(const PredictionNames& names,
                                                const std::string& of_streams, Index normed) const;

 private:
  void start(BlockSpec& block) const;

  Decoder& decoder_;
  Index count_;
};

}  // namespace shardpress
