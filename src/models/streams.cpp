#include "models/streams.h"

namespace shardpress {

Streams::Streams(Decoder& decoder, const char* count_key)
    : decoder_(decoder),
      count_(decoder.config().count_up_to(kMostStreams, "residual streams", count_key, 4)) {
  decoder.add.into = kSublayerSum;
  start(decoder.model.blocks.front());
}

void Streams::start(BlockSpec& block) const {
  for (Index i = 0; i < count_; ++i)
    block.append(AddOp{kResidual, {.into = stream_value(i), .replaces = true}});
}

BlockSpec* Streams::add_prediction_block(const PredictionNames& names,
                                         const std::string& of_streams, Index normed) const {
  if (!decoder_.predicts_by(names)) return nullptr;
  const Index hidden = decoder_.model.hidden;
  BlockSpec& block = decoder_.model.blocks.emplace_back(BlockSpec{names.prefix});
  block.append(PredictionInputOp{decoder_.norm({}, names.embedding_norm),
                                 decoder_.norm({}, names.hidden_norm, normed), kSpare, count_,
                                 kSpare + 1});
  block.sites.push_back({.input = kSpare,
                         .linears = {{names.projection, hidden, hidden}},
                         .then = ResidualOp{.replaces = true}});
  start(block);
  block.sites.push_back({.input = kSpare + 1,
                         .linears = {{of_streams, hidden, hidden}},
                         .then = ResidualOp{.into = stream_value(0)},
                         .groups = count_,
                         .is_for_each_stream = true});
  return &block;
}

void Streams::add_sublayer(BlockSpec& block, ReadStreamsOp read,
                           const std::function<void()>& add_sites) const {
  block.append(std::move(read));
  add_sites();
  block.await_experts();
  block.append(WriteStreamsOp{count_});
}

ReadStreamsOp Streams::by_sinkhorn(const std::string& stem, bool writes) const {
  const Fields& config = decoder_.config();
  const Index features = count_ * decoder_.model.hidden;
  const Index rows = writes ? (2 + count_) * count_ : count_;
  return {count_, decoder_.bare_norm(features),
          ReadStreamsOp::Sinkhorn{
              {stem + "fn", {rows, features}},
              {stem + "base", {rows}},
              {stem + "scale", {writes ? 3 : 1}},
              static_cast<float>(config.number("hc_eps", 1e-6)),
              config.count_up_to(limits::kBlocks, "steps", "hc_sinkhorn_iters", 20)}};
}

}  // namespace shardpress
