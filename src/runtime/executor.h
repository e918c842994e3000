#pragma once

#include <functional>
#include <map>
#include <vector>

#include "runtime/input_reader.h"
#include "runtime/ops/attention.h"

namespace shardpress {

/// What calibration has seen of a site's input. It is the same on every rank.
struct InputStatistics {
  std::vector<FeatureStatistic> features;
  /// The sum of x x' over tokens. Null unless asked for.
  Buffer<float> hessian;

  [[nodiscard]] Matrix hessian_view() const {
    return padded_view(hessian, std::ssize(features), std::ssize(features));
  }
};

using InputVisit = std::function<void(Index batch, Operand input)>;
using Driver = std::function<void(const std::function<Operand(Index batch)>&)>;

/// Watchers of a site as it advances. Any may be null.
struct Watchers {
  CacheObserver* cache = nullptr;
  /// Sees this rank's rows of each layer's output, bias included; where the layer adds to a
  /// value in place, it sees the sum.
  std::function<void(Index batch, const std::vector<Matrix>& outputs)> outputs;
  CachedKv cached;
  /// Called just before a batch's outputs are made.
  std::function<void(Index batch)> before;
};

/// The forward pass. It takes all batches through one site of a block before the next, so that a
/// caller can observe a site's input, change its weights, and go on.
///
/// Every method is collective. Within a block, sites must advance in order, since the executor
/// holds the values between them. An expert's track is its own tokens.
class BlockExecutor {
 public:
  /// For these blocks, or for one expert. Not collective.
  BlockExecutor(Worker worker, const Architecture& model, std::span<const BlockSpec> blocks,
                Batches batches, ActivationPool& pool);

  /// Visits an input in some batches, with all its features. Each run of a block-diagonal layer's
  /// input is visited by itself, so the runs share their statistics.
  void for_each_input(const Block& block, const Input& input, TrackStores track, Range batches,
                      const InputVisit& visit);
  /// `drive`, unless null, must call the function that it is given for each of the batches in turn,
  /// and gets that batch's input from it. So another sweep can share this one.
  /// The Hessian and `drive` see the input through `quantizer`, and the features' statistics do
  /// not.
  [[nodiscard]] InputStatistics observe(const Block& block, const Site& site, TrackStores track,
                                        Range batches, bool with_hessian, const Driver& drive = {},
                                        const std::optional<ActivationQuantizer>& quantizer = {});
  /// Runs ops that stand outside the sites.
  void run(const Block& block, std::span<const ValueOp> ops, TrackStores track);
  /// Runs a site's layers and its ops.
  void advance(const Block& block, const Site& site, TrackStores track,
               const Watchers& watchers = {});

  [[nodiscard]] const Sharding& sharding() const { return sharding_; }

  /// Its values, and its RoPE tables, which never spill.
  [[nodiscard]] static StoreBytes store_bytes(const Load& load);
  /// The cost of `observe`, which holds the Hessian, with that of a driver.
  [[nodiscard]] static Cost observe_cost(const Load& load, const BlockSpec& block, const Site& site,
                                         bool with_hessian, const Cost& driving = {});
  /// The cost of `run` on a block's ops that stand outside its sites.
  [[nodiscard]] static Cost outside_cost(const Load& load, const BlockSpec& block);
  /// The cost of `advance`, for layers that do not quantize their inputs.
  [[nodiscard]] static Cost advance_cost(const Load& load, const BlockSpec& block,
                                         const Site& site);

 private:
  [[nodiscard]] InputReader reader_of(const Block& block, const Input& input, TrackStores track,
                                      Range batches) {
    return {worker_, block, input, store_of(input.value, track), batches};
  }
  [[nodiscard]] ActivationStore& store_of(ValueId value, TrackStores track) {
    return stays_with_track(value) ? track.at(value) : values_.at(value);
  }
  [[nodiscard]] OpPass pass_of(const Block& block, TrackStores track);

  Worker worker_;
  Batches batches_;
  Sharding sharding_;
  ValueStores values_;
  RopeTables ropes_;
};

}  // namespace shardpress
