#pragma once

#include <array>
#include <vector>

#include "runtime/batch.h"
#include "runtime/block.h"
#include "runtime/observers.h"
#include "runtime/sharding.h"

namespace shardpress {

/// Watches what enters the KV cache. Ranks that share a key-value head both see it.
struct CacheObserver {
  FeatureObserver keys;
  FeatureObserver values;
};

/// The layers whose outputs attention reads, as sites and places in them.
[[nodiscard]] std::vector<std::pair<Site, std::size_t>> attention_layers(const BlockSpec& block);

/// Takes projections, which are dealt by tile, to attention's output, which is dealt by query head.
///
/// It has room for two batches, so that one can travel while the one before is attended.
class AttentionStage {
 public:
  AttentionStage(Worker worker, const Architecture& model, Batches batches);

  [[nodiscard]] CacheObserver make_observer() const;

  /// Where this rank's rows of each of the `attention_layers` are to be put for this batch.
  [[nodiscard]] std::vector<Matrix> projections(const Block& block, Index batch) const;
  /// Collective. Starts sending them to the ranks whose heads need them. In latent attention,
  /// `turning` is the end of every head's key.
  void send(const Block& block, Index batch, Matrix turning = {});
  /// Collective. Attends with this rank's heads. `observer` may be null.
  void attend(const Block& block, Index batch, Operand output, CacheObserver* observer);

  /// The rows of floats, a batch wide, that one holds.
  [[nodiscard]] static Index float_rows(const Sharding& sharding, const Architecture& model,
                                        int rank);

 private:
  /// The last is what the cache's latent gives: keys and values, head by head.
  enum Role : std::uint8_t { kQueries, kKeys, kValues, kExpanded };

  struct Slot {
    Buffer<float> projections;
    Buffer<float> heads;
    std::vector<Completion> transfers;
  };

  /// The rows that a rank's heads use, of each role.
  [[nodiscard]] static std::array<Range, 4> rows_needed(const Sharding& sharding,
                                                        const Architecture& model, int rank);
  [[nodiscard]] static Index projected_rows(const Sharding& sharding, const Architecture& model,
                                            int rank);
  void unpack_latent(Index batch) const;
  [[nodiscard]] Matrix received(Role role, Index batch) const;
  void place(Matrix heads, const std::optional<Norm>& norm, const Batch& batch) const;
  void quantize(Matrix heads, const std::optional<ActivationQuantizer>& quantizer) const;

  Worker worker_;
  const Architecture& model_;
  Batches batches_;
  Sharding sharding_;
  /// For each rank.
  std::vector<std::array<Range, 4>> needed_;
  Buffer<float> cosines_;
  Buffer<float> sines_;
  std::array<Slot, 2> slots_;
};

}  // namespace shardpress
