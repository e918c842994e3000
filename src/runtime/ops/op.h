#pragma once

// How the ops of models/block_spec.h run. Each has a file here, with its cost beside it.

#include <functional>
#include <memory>
#include <vector>

#include "runtime/activation_store.h"
#include "runtime/block.h"
#include "runtime/cost.h"

namespace shardpress {

struct CacheObserver;

/// The cosines and sines of one kind of RoPE, as [frequencies, positions].
struct RopeTable {
  RopeTable(Backend& device, const Rope& kind, Batches batches);

  Rope rope;
  Buffer<float> cosines;
  Buffer<float> sines;
};

/// One batch at a site.
struct SiteBatch {
  Index number;
  Index tokens;
  /// All features of the site's input, before any norm.
  Operand input;
  /// Sets outputs[i] to this rank's rows of layer i's output, bias included, + beta * outputs[i].
  std::function<void(const std::vector<Matrix>& outputs, float beta)> project;
};

/// What an op works with while all batches pass its site.
struct SitePass {
  Worker worker;
  Batches batches;
  const Block& block;
  std::span<const RopeTable> ropes;
  /// Null unless the KV cache is observed.
  CacheObserver* cache;
  std::function<ActivationStore&(ValueId)> store;
  /// Collective. Visits the batches in order.
  std::function<void(const std::function<void(const SiteBatch&)>&)> for_each_batch;
};

/// A site, as one group of ranks shares it.
struct ShardedSite {
  const Sharding& sharding;
  const Site& spec;
  /// The rows of each of its layers.
  std::vector<Partition> layers;
};

/// Making one allocates nothing on the device, so a job that is only planned can ask it too.
class OpRunner {
 public:
  explicit OpRunner(ShardedSite site) : site_(std::move(site)) {}
  virtual ~OpRunner() = default;

  /// The values that it writes besides the residual stream, and the ranks' shares of each.
  [[nodiscard]] virtual std::vector<std::pair<ValueId, Partition>> writes() const { return {}; }
  /// The cost of `run`, without the site's input and its layers' GEMMs.
  [[nodiscard]] virtual Cost cost(const Load& load) const = 0;
  /// Collective. Calls `project` once for each batch.
  virtual void run(const SitePass& pass) const = 0;

 protected:
  ShardedSite site_;
};

[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const AttentionOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ActivationOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const StoreOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ResidualOp& op);

}  // namespace shardpress
