#pragma once

#include "runtime/executor.h"
#include "runtime/pools.h"

namespace shardpress {

/// The bytes of some streams.
struct StoreBytes {
  Index whole = 0;
  /// What they hold on the device beyond their room, if they do not fit it.
  Index slots = 0;

  StoreBytes& operator+=(StoreBytes other) {
    whole += other.whole;
    slots += other.slots;
    return *this;
  }
};

/// Upper bounds on what a rank needs. Unless they say otherwise, they are of the back end's memory.
class Footprint {
 public:
  /// `batches` are those of all groups, and may be empty if no forward pass runs.
  Footprint(const RankPosition& position, const Architecture& model, Batches batches);

  [[nodiscard]] const RankPosition& position() const { return position_; }
  [[nodiscard]] Index widest() const { return widest_; }
  [[nodiscard]] Index floats(Index features) const { return padded_bytes(features, widest_); }
  [[nodiscard]] Index operands(Index features) const {
    return padded_bytes(features, widest_, position_.precision);
  }
  [[nodiscard]] StoreBytes store(Index features, Precision precision) const;
  [[nodiscard]] StoreBytes residual() const;
  [[nodiscard]] StoreBytes mixture_inputs() const;

  /// This rank's share of one block, or all of an expert.
  [[nodiscard]] Index block(const BlockSpec& block) const;
  /// The most that a `BlockReader` holds of the next block.
  [[nodiscard]] Index read_ahead(std::span<const BlockSpec> blocks) const;
  /// A `BlockReader` and the block that it has returned.
  [[nodiscard]] Index blocks(std::span<const BlockSpec> blocks) const;
  /// `embed`, while it runs. It takes twice as much of the host's memory besides.
  [[nodiscard]] Index embedding() const;
  /// A `BlockExecutor`'s buffers, and its streams.
  [[nodiscard]] Index executor(std::span<const BlockSpec> blocks) const;
  [[nodiscard]] StoreBytes sweeper_streams() const;
  /// What it adds while a site advances, and for a model that quantizes its activations.
  [[nodiscard]] Index advancing(const BlockSpec& block, Site site) const;
  [[nodiscard]] Index quantized_input(std::span<const BlockSpec> blocks) const;
  /// A `Head`, and the summaries of its logits.
  [[nodiscard]] Index head() const;

  // The rest are 0 without a mixture.

  /// `route`, while it runs.
  [[nodiscard]] Index router() const;
  /// The host's memory that a `Routing` takes, and while it is made.
  [[nodiscard]] Index routing() const;
  /// A `Dispatch`, while its tokens travel.
  [[nodiscard]] Index dispatch(WaveShape wave) const;
  /// A stream of each of this many experts' tokens, with some room for an uneven router; and at
  /// worst.
  [[nodiscard]] StoreBytes expert_streams(Index experts, Index features) const;
  [[nodiscard]] Index fullest_expert_streams(Index experts, Index features) const;
  /// Of the rank that has an expert to itself.
  [[nodiscard]] Footprint alone() const { return {position_.alone(), model_, batches_}; }

 private:
  [[nodiscard]] Index own(const Partition& partition) const;
  [[nodiscard]] Index attention_scratch() const;

  RankPosition position_;
  const Architecture& model_;
  Sharding sharding_;
  Batches batches_;
  Index widest_;
  Index all_tokens_;
  // Of this group.
  Index tokens_ = 0;
  Index padded_tokens_ = 0;
  Index attention_scratch_;
};

}  // namespace shardpress
