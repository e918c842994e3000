#pragma once

#include <array>
#include <functional>
#include <vector>

#include "runtime/activation_store.h"
#include "runtime/attention_stage.h"
#include "runtime/block.h"
#include "runtime/observers.h"
#include "runtime/sharding.h"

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
  /// residual, it sees the sum.
  std::function<void(Index batch, const std::vector<Matrix>& outputs)> outputs;
};

/// The most features of each kind that a `BlockExecutor` holds.
struct ExecutorShape {
  // This rank's, in streams.
  Index inner = 0;
  Index query_latent = 0;
  Index cache_latent = 0;
  // This rank's, of one batch.
  Index values = 0;
  Index multiplier = 0;
  // All ranks', of one batch.
  Index normalized = 0;
  Index inputs = 0;
  /// Outputs that must be put together before they can be used.
  Index assembled = 0;
  /// The bytes for each token of a batch that is gathered.
  Index gathered_bytes = 0;

  [[nodiscard]] static ExecutorShape of(const RankPosition& position, const Architecture& model,
                                        std::span<const BlockSpec> blocks);
};

/// The one forward pass. It takes all batches through one site of a block before the next, so that
/// a caller can observe a site's input, change its weights, and go on.
///
/// Every method is collective. Within a block, sites must advance in order, since the sweeper holds
/// what lies between them. For an expert, the `residual` is its own tokens.
class BlockExecutor {
 public:
  /// For these blocks, or for one expert.
  BlockExecutor(Worker worker, const Architecture& model, std::span<const BlockSpec> blocks,
                Batches batches, ActivationPool& pool);

  /// Visits the site's input in some batches, with all its features.
  void for_each_input(const Block& block, Site site, ActivationStore& residual, Range batches,
                      const InputVisit& visit);
  /// `also`, unless null, visits the input on the same pass.
  [[nodiscard]] InputStatistics observe(const Block& block, Site site, ActivationStore& residual,
                                        Range batches, bool with_hessian,
                                        const InputVisit& also = {});

  /// Runs a site's layers, and what follows them up to the next site's input. Does nothing if the
  /// block lacks the site.
  void advance(const Block& block, Site site, ActivationStore& residual,
               const Watchers& watchers = {});
  void advance(const Block& block, std::span<const Site> sites, ActivationStore& residual);

  [[nodiscard]] const Sharding& sharding() const { return sharding_; }
  [[nodiscard]] CacheObserver make_cache_observer() const {
    return attention_.value().make_observer();
  }

 private:
  [[nodiscard]] Range all_batches() const { return {0, std::ssize(batches_)}; }
  /// Visits each batch with all its features, while the next travels.
  void for_each_gathered(const Partition& owners, ActivationStore& own, Range batches,
                         const InputVisit& visit);
  /// outputs[i] = layer i's own rows * input + bias + beta * outputs[i].
  void project(const std::vector<WeightOperand>& factors, Operand input,
               const std::vector<Matrix>& outputs, float beta);

  void advance_to_latents(const Block& block, Site site, const std::vector<WeightOperand>& factors,
                          ActivationStore& residual, const Watchers& watchers);
  void advance_attention(const Block& block, Site site, const std::vector<WeightOperand>& factors,
                         ActivationStore& residual, const Watchers& watchers);
  void advance_mlp(const Block& block, const std::vector<WeightOperand>& factors,
                   ActivationStore& residual, const Watchers& watchers);
  void advance_output(const Block& block, Site site, const std::vector<WeightOperand>& factors,
                      ActivationStore& residual, const Watchers& watchers);
  /// Where the site's input is kept.
  [[nodiscard]] ActivationStore& source_of(Site site, ActivationStore& residual);
  [[nodiscard]] Operand normalize(const Norm& norm, Operand whole) const;

  Worker worker_;
  const Architecture& model_;
  Batches batches_;
  Sharding sharding_;
  ExecutorShape shape_;
  std::optional<AttentionStage> attention_;
  /// This rank's features of the activations inside the block.
  ActivationStore inner_;
  ActivationStore query_latent_;
  ActivationStore cache_latent_;
  std::array<Buffer<std::byte>, 2> gathered_;
  Buffer<std::byte> normalized_;
  Buffer<float> values_;
  Buffer<float> multiplier_;
  Buffer<float> assembled_;
  Buffer<std::byte> quantized_;
};

}  // namespace shardpress
