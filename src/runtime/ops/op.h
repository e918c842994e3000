// How the ops of models/op_spec.h run. Each has a file here, with its cost beside it.
#pragma once

#include <functional>
#include <memory>

#include "runtime/activation_store.h"
#include "runtime/block.h"
#include "runtime/cost.h"
#include "runtime/rope_tables.h"

namespace shardpress {

struct CacheObserver;

/// What an op works with while all batches pass it.
struct OpPass {
  Worker worker;
  Batches batches;
  const Block& block;
  const RopeTables& ropes;
  std::function<ActivationStore&(ValueId)> store;
};

/// One batch at a site.
struct SiteBatch {
  Index number;
  Index tokens;
  /// Sets outputs[i] to this rank's rows of the op's layer i, bias included, + beta * outputs[i].
  /// It also fills the values that the site's other layers are stored in.
  std::function<void(const std::vector<Matrix>& outputs, float beta)> project;
  /// See `Site::is_for_each_stream`.
  Index stream = 0;
};

/// While samples are written: a batch's keys and values in one block, position after position.
using CachedKv = std::function<Operand(Index batch)>;

struct SitePass : OpPass {
  /// Null unless the KV cache is observed.
  CacheObserver* cache;
  /// Collective. Visits the batches in order.
  std::function<void(const std::function<void(const SiteBatch&)>&)> for_each_batch;
  CachedKv cached;
};

/// A site, as one group of ranks shares it.
struct ShardedSite {
  const Sharding& sharding;
  const Site& spec;
  /// The rows of each of the op's layers.
  std::vector<Partition> layers;
  /// The rows of each value that a layer of this site or of an earlier one was stored in.
  std::map<ValueId, Partition> stored;
};

/// A value that an op writes.
struct WrittenValue {
  ValueId value;
  /// The rows that this rank holds.
  Index rows;
  /// The ranks' shares, if a site reads it and they are not those of `Sharding::features`.
  std::optional<Partition> features;
  bool is_float32 = false;
};

/// Making one allocates nothing on the device, so a job that is only planned can ask it too.
template <class Pass>
class Runner {
 public:
  virtual ~Runner() = default;

  /// The values that it writes besides the residual stream, for samples of at most this length.
  [[nodiscard]] virtual std::vector<WrittenValue> writes(Index /*longest*/) const { return {}; }
  /// The cost of `run`, without a site's input and its layers' GEMMs.
  [[nodiscard]] virtual Cost cost(const Load& load) const = 0;
  /// Collective. At a site, it calls `project` once for each batch.
  virtual void run(const Pass& pass) const = 0;
};

class OpRunner : public Runner<SitePass> {
 public:
  explicit OpRunner(ShardedSite site) : site_(std::move(site)) {}

 protected:
  ShardedSite site_;
};

[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const AttentionOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ActivationOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const StoreOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ResidualOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ScanOp& op);
[[nodiscard]] std::unique_ptr<OpRunner> make_runner(ShardedSite site, const NgramGateOp& op);

using ValueRunner = Runner<OpPass>;

[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding, const AddOp& op);
[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding,
                                                       const ReadStreamsOp& op);
[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding,
                                                       const WriteStreamsOp& op);
[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding,
                                                       const PerLayerInputOp& op);
[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding,
                                                       const NgramLookUpOp& op);
[[nodiscard]] std::unique_ptr<ValueRunner> make_runner(const Sharding& sharding,
                                                       const PredictionInputOp& op);

}  // namespace shardpress
