#include "models/streams.h"

namespace shardpress {

Streams::Streams(Decoder& decoder, const char* count_key)
    : decoder_(decoder),
      count_(decoder.config().count_up_to(kMostStreams, "residual streams", count_key, 4)) {
  decoder.add.into = kSublayerSum;
  for (Index i = 0; i < count_; ++i)
    decoder.model.blocks.front().append(
        AddOp{kResidual, {.into = stream_value(i), .replaces = true}});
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
