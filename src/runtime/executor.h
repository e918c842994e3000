#pragma once

#include <functional>
#include <map>
#include <vector>

#include "runtime/ops/attention.h"
#include "runtime/ops/op.h"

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

/// Watchers of a site as it advances. Either may be null.
struct Watchers {
  CacheObserver* cache = nullptr;
  /// Sees this rank's rows of each layer's output, bias included; where the layer adds to the
  /// residual stream in place, it sees the sum.
  std::function<void(Index batch, const std::vector<Matrix>& outputs)> outputs;
};

/// What a site or a router reads: one of a block's values, through a norm if there is one.
struct Input {
  ValueId value;
  const NormSpec* norm;
  /// The ranks' shares of the value.
  Partition features;

  [[nodiscard]] static Input of(const Sharding& sharding, const BlockSpec& block, const Site& site);
  /// The cost of `BlockExecutor::for_each_input` on all batches.
  [[nodiscard]] Cost cost(const Load& load, Phase phase) const;
};

/// The forward pass. It takes all batches through one site of a block before the next, so that a
/// caller can observe a site's input, change its weights, and go on.
///
/// Every method is collective. Within a block, sites must advance in order, since the executor
/// holds the values between them. For an expert, the `residual` is its own tokens.
class BlockExecutor {
 public:
  /// For these blocks, or for one expert. Not collective.
  BlockExecutor(Worker worker, const Architecture& model, std::span<const BlockSpec> blocks,
                Batches batches, ActivationPool& pool);

  /// Visits an input in some batches, with all its features.
  void for_each_input(const Block& block, const Input& input, ActivationStore& residual,
                      Range batches, const InputVisit& visit);
  /// `also`, unless null, visits the input on the same pass.
  [[nodiscard]] InputStatistics observe(const Block& block, const Site& site,
                                        ActivationStore& residual, Range batches, bool with_hessian,
                                        const InputVisit& also = {});
  /// Runs a site's layers and its op.
  void advance(const Block& block, const Site& site, ActivationStore& residual,
               const Watchers& watchers = {});

  [[nodiscard]] const Sharding& sharding() const { return sharding_; }

  /// The features and the precision of each value that it holds between sites.
  using ValueShapes = std::map<ValueId, std::pair<Index, Precision>>;
  [[nodiscard]] static ValueShapes value_shapes(const RankPosition& position,
                                                const Architecture& model,
                                                std::span<const BlockSpec> blocks);
  /// Its values, and its RoPE tables, which never spill.
  [[nodiscard]] static StoreBytes store_bytes(const Load& load);
  /// The cost of `observe`, which holds the Hessian.
  [[nodiscard]] static Cost observe_cost(const Load& load, const BlockSpec& block, const Site& site,
                                         bool with_hessian);
  /// The cost of `advance`, for layers that do not quantize their inputs.
  [[nodiscard]] static Cost advance_cost(const Load& load, const BlockSpec& block,
                                         const Site& site);

 private:
  /// Visits each batch's input, after the norm and before it, while the next batch is gathered.
  void for_each_gathered(const Block& block, const Input& input, ActivationStore& residual,
                         Range batches, const std::function<void(Index, Operand, Operand)>& visit);
  [[nodiscard]] ActivationStore& store_of(ValueId value, ActivationStore& residual) {
    return value == kResidual ? residual : values_.at(value);
  }

  Worker worker_;
  Batches batches_;
  Sharding sharding_;
  std::map<ValueId, ActivationStore> values_;
  std::vector<RopeTable> ropes_;
};

}  // namespace shardpress
