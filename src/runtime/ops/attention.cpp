// Attention in all its forms, sharded by query head.
#include "runtime/ops/attention.h"

#include <cmath>

#include "device/gpu_shapes.h"
#include "device/kernels/kernel.h"
#include "runtime/ops/head_exchange.h"
#include "runtime/ops/indexer.h"

namespace shardpress {
namespace {

enum AttentionInput : std::uint8_t {
  kQueryRows,
  kKeyRows,
  kValueRows,
  kCommonKey,
  kGateRows,
  kPooledValues,
  kPooledGates,
  kIndexQueries,
  kIndexWeights,
  kIndexKeys,
  kIndexGates,
};

/// A rank's query heads, and the KV heads that they read.
struct OwnHeads {
  OwnHeads(const AttentionOp& op, int rank, int ranks)
      : queries(Partition(op.heads, 1, ranks).of(rank)),
        kv(Feed::by_head({op.kv_heads}, op.kv_heads, op.heads, ranks).wanted[rank]),
        key_rows(kv.size() * op.head_size),
        value_rows(kv.size() * op.value_size) {}

  Range queries;
  Range kv;
  Index key_rows;
  Index value_rows;
};

bool runs_indexer(const AttentionOp& op, Index longest) {
  return op.indexer && op.indexer->sharing != Sharing::kTakes &&
         selection_rows(*op.indexer, longest) > 0;
}

std::vector<Feed> attention_feeds(const AttentionOp& op, int ranks, Index longest) {
  const auto by_head = [&](const RowSource& rows, Index heads,
                           const std::optional<NormSpec>& norm) {
    const bool spans_heads = norm && norm->size > op.head_size;
    return spans_heads ? Feed::whole(rows, ranks) : Feed::by_head(rows, heads, op.heads, ranks);
  };
  std::vector feeds{by_head(op.queries, op.heads, op.query_norm),
                    by_head(op.keys, op.kv_heads, op.key_norm), by_head(op.values, op.kv_heads, {}),
                    Feed::whole(op.common_key, ranks), by_head(op.gates, op.heads, {})};
  const PooledKeys pooled = op.pooled.value_or(PooledKeys());
  const IndexerSpec indexer = runs_indexer(op, longest) ? op.indexer.value() : IndexerSpec();
  for (const RowSource& rows : {pooled.values, pooled.gates, indexer.queries, indexer.weights,
                                indexer.keys.values, indexer.keys.gates})
    feeds.push_back(Feed::whole(rows, ranks));
  return feeds;
}

/// The runs of tokens that attend within themselves.
std::vector<Range> attended_runs(const AttentionOp& op, const Batch& batch) {
  if (op.chunk == 0) return batch.samples;
  std::vector<Range> chunks;
  for (const Range sample : batch.samples)
    for_each_piece(sample, op.chunk, [&](Range chunk) { chunks.push_back(chunk); });
  return chunks;
}

/// The rows of the buffers that a pass needs beside its inputs.
struct SpareRows {
  SpareRows(const AttentionOp& op, const OwnHeads& heads, Index longest)
      : keys(op.common_key.exists() || op.kv_sharing == Sharing::kTakes ? heads.key_rows : 0),
        values(op.kv_sharing == Sharing::kTakes ? heads.value_rows : 0),
        pooled(op.pooled ? op.pooled->size() : 0) {
    if (!op.indexer || !runs_indexer(op, longest)) return;
    pooled = std::max(pooled, op.indexer->keys.size());
    words = op.indexer->sharing == Sharing::kNone ? selection_rows(*op.indexer, longest) : 0;
  }

  Index keys;
  Index values;
  Index pooled;
  Index words = 0;
};

class AttentionPass {
 public:
  AttentionPass(const SitePass& pass, const ShardedSite& site, const AttentionOp& op)
      : pass_(pass),
        device_(pass.worker.device),
        op_(op),
        heads_(op, site.sharding.rank(), site.sharding.ranks()),
        inputs_(pass, site,
                attention_feeds(op, site.sharding.ranks(), longest_sample(pass.batches))) {
    const SpareRows rows(op, heads_, longest_sample(pass.batches));
    const Index tokens = widest(pass.batches);
    keys_ = padded_buffer(device_, rows.keys, tokens);
    values_ = padded_buffer(device_, rows.values, tokens);
    pooled_ = padded_buffer(device_, rows.pooled, tokens);
    words_ = padded_buffer(device_, rows.words, tokens);
  }

  void run() {
    inputs_.for_each_batch([this](Index number) { attend(number); });
  }

 private:
  void attend(Index number) const {
    const Batch& batch = pass_.batches[number];
    const Matrix queries = own_heads(kQueryRows, heads_.queries, op_.query_norm);
    rotate(op_.rope, queries, batch);
    if (op_.temperature) apply_temperature(*op_.temperature, queries, batch);
    const auto [keys, values] = keys_and_values(number);
    if (pass_.cache != nullptr) {
      pass_.cache->keys.add(keys, batch.part);
      pass_.cache->values.add(values, batch.part);
    }
    if (const auto& quantizer = pass_.block.key_quantizer)
      device_.launch(QuantizeActivations{keys, keys, *quantizer});
    if (const auto& quantizer = pass_.block.value_quantizer)
      device_.launch(QuantizeActivations{values, values, *quantizer});

    const Index group_size = op_.heads / op_.kv_heads;
    const std::vector<Range> runs = attended_runs(op_, batch);
    const Operand output =
        pass_.store(kInner).write(number, heads_.queries.size() * op_.value_size);
    Attention attention{.queries = queries,
                        .keys = keys,
                        .values = values,
                        .output = output,
                        .samples = runs,
                        .head_size = op_.head_size,
                        .group_size = group_size,
                        .first_in_group = heads_.queries.begin % group_size,
                        .window = op_.window,
                        .score_scale = op_.score_scale,
                        .value_size = op_.value_size,
                        .sinks = pass_.block.constant(op_.sinks, heads_.queries.begin),
                        .soft_cap = op_.soft_cap,
                        .all_heads = op_.heads};
    if (op_.indexer) attention.selection = select(*op_.indexer, number);
    if (op_.pooled) {
      attention.pooled = pool(*op_.pooled, batch, kPooledValues, kPooledGates);
      attention.pool_rate = op_.pooled->rate;
    }
    if (batch.position) {
      attend_to_cache(attention, pass_.cached(number), *batch.position);
    } else {
      device_.attend(attention);
    }

    if (op_.rope && op_.rotates_back()) {
      device_.launch(Combine{output, {}, 0, queries});
      rotate(op_.rope->reversed(), queries, batch);
      device_.launch(Convert{queries, output});
    }
    if (op_.gates.exists()) {
      device_.launch(GateRows{inputs_.received(kGateRows), output,
                              op_.heads * op_.value_size / op_.gates.count});
    }
  }

  /// Adds the newest token of each sample to its cache, and attends to that.
  void attend_to_cache(const Attention& step, Operand cache, Index position) const {
    const Index rows = step.keys.rows + step.values.rows;
    const Index first = position * rows;
    device_.launch(Convert{step.keys, cache.row_range({first, first + step.keys.rows})});
    device_.launch(Convert{step.values, cache.row_range({first + step.keys.rows, first + rows})});
    Range seen{op_.chunk > 0 ? position / op_.chunk * op_.chunk : 0, position + 1};
    if (op_.window > 0) seen.begin = std::max(seen.begin, seen.end - op_.window);
    const PaddedMatrix means(device_, step.output.rows, step.output.columns);
    device_.launch(AttendToCache{step.queries, cache, rows, step.keys.rows, seen, means.view(),
                                 step.head_size, step.value_size, step.group_size,
                                 step.first_in_group, step.score_scale, step.soft_cap, step.sinks});
    device_.launch(Convert{means.view(), step.output});
  }

  /// An input's rows of these heads, after a norm that may need the other heads too.
  [[nodiscard]] Matrix own_heads(AttentionInput input, Range heads,
                                 const std::optional<NormSpec>& norm) const {
    const Matrix rows = inputs_.received(input);
    if (!norm) return rows;
    pass_.block.normalize(device_, *norm, rows, rows);
    return norm->size > op_.head_size ? rows.row_range(heads.scaled(op_.head_size)) : rows;
  }

  void rotate(const std::optional<Rope>& rope, Matrix heads, const Batch& batch) const {
    if (rope) pass_.ropes.rotate(*rope, heads, op_.head_size, batch);
  }

  void apply_temperature(const Temperature& temperature, Matrix queries, const Batch& batch) const {
    const auto heat = [&](Matrix own, Index position) {
      const Index periods = (position + temperature.shift) / temperature.period;
      device_.launch(ScaleValues{
          own, own, static_cast<float>(1 + temperature.beta * std::log1p(real(periods)))});
    };
    if (batch.position) return heat(queries, *batch.position);
    for (const Range sample : batch.samples) {
      const Index origin = sample.begin - temperature.shift;
      for_each_piece({origin + temperature.period, sample.end}, temperature.period,
                     [&](Range run) { heat(queries.column_range(run), run.begin - sample.begin); });
    }
  }

  [[nodiscard]] std::pair<Matrix, Matrix> keys_and_values(Index number) const {
    const Batch& batch = pass_.batches[number];
    const Range of_keys{0, heads_.key_rows};
    const Range of_values = Range{0, heads_.value_rows}.shifted(of_keys.end);
    if (op_.kv_sharing == Sharing::kTakes) {
      const Operand kept = pass_.store(op_.shared_kv()).read(number);
      const Matrix keys = padded_view(keys_, of_keys.size(), batch.size());
      const Matrix values = padded_view(values_, of_values.size(), batch.size());
      device_.launch(Combine{kept.row_range(of_keys), {}, 0, keys});
      device_.launch(Combine{kept.row_range(of_values), {}, 0, values});
      return {keys, values};
    }
    const Matrix keys =
        op_.common_key.exists() ? latent_keys(batch) : own_heads(kKeyRows, heads_.kv, op_.key_norm);
    rotate(op_.rope, keys, batch);
    if (!op_.values.exists()) return {keys, keys};
    const Matrix values = own_heads(kValueRows, heads_.kv, op_.value_norm);
    if (op_.kv_sharing == Sharing::kKeeps) {
      const Operand kept = pass_.store(op_.shared_kv()).write(number, of_values.end);
      device_.launch(Convert{keys, kept.row_range(of_keys)});
      device_.launch(Convert{values, kept.row_range(of_values)});
    }
    return {keys, values};
  }

  /// Each head's own part of its key, and then the part that all share.
  [[nodiscard]] Matrix latent_keys(const Batch& batch) const {
    const Matrix keys = padded_view(keys_, heads_.key_rows, batch.size());
    if (keys.rows == 0) return keys;
    const Index common = op_.common_key.count;
    const Index own = op_.head_size - common;
    device_.launch(
        CopyRuns{inputs_.received(kKeyRows), keys, heads_.kv.size(), own, own, op_.head_size});
    device_.launch(CopyRuns{inputs_.received(kCommonKey), keys.row_range({own, keys.rows}),
                            heads_.kv.size(), common, 0, op_.head_size});
    return keys;
  }

  [[nodiscard]] Matrix pool(const PooledKeys& spec, const Batch& batch, AttentionInput values,
                            AttentionInput gates) const {
    return pool_keys(pass_, spec, batch, inputs_.received(values), inputs_.received(gates),
                     pooled_);
  }

  /// Collective.
  [[nodiscard]] KeySelection select(const IndexerSpec& indexer, Index number) const {
    const Batch& batch = pass_.batches[number];
    const Index rows = selection_rows(indexer, longest_sample({&batch, 1}));
    if (rows == 0) return {};
    KeySelection selection{{},
                           rows / indexer.sets(),
                           indexer.unit(),
                           op_.heads / indexer.sets(),
                           heads_.queries.begin};
    if (indexer.sharing == Sharing::kTakes) {
      selection.words = pass_.store(kSelection).read(number).floats();
      return selection;
    }
    selection.words = indexer.sharing == Sharing::kKeeps
                          ? pass_.store(kSelection).write(number, rows).floats()
                          : padded_view(words_, rows, batch.size());
    const Matrix queries = inputs_.received(kIndexQueries);
    if (indexer.query_norm) pass_.block.normalize(device_, *indexer.query_norm, queries, queries);
    if (indexer.rope) pass_.ropes.rotate(*indexer.rope, queries, indexer.keys.size(), batch);
    select_keys(
        pass_.worker, indexer,
        {queries, pool(indexer.keys, batch, kIndexKeys, kIndexGates),
         indexer.weights.exists() ? inputs_.received(kIndexWeights) : Matrix{}, batch.samples},
        selection.words);
    return selection;
  }

  const SitePass& pass_;
  Backend& device_;
  const AttentionOp& op_;
  OwnHeads heads_;
  HeadExchange inputs_;
  Buffer<float> keys_;
  Buffer<float> values_;
  Buffer<float> pooled_;
  Buffer<float> words_;
};

class AttentionRunner : public OpRunner {
 public:
  AttentionRunner(ShardedSite site, const AttentionOp& op)
      : OpRunner(std::move(site)),
        op_(op),
        heads_(op, site_.sharding.rank(), site_.sharding.ranks()) {}

  [[nodiscard]] std::vector<WrittenValue> writes(Index longest) const override {
    std::vector<WrittenValue> values{
        {kInner, heads_.queries.size() * op_.value_size,
         Partition(op_.heads * op_.value_size, op_.value_size, site_.sharding.ranks())}};
    if (op_.kv_sharing == Sharing::kKeeps)
      values.push_back({op_.shared_kv(), heads_.key_rows + heads_.value_rows});
    if (op_.indexer && op_.indexer->sharing == Sharing::kKeeps)
      values.push_back({kSelection, selection_rows(*op_.indexer, longest), {}, true});
    return values;
  }

  [[nodiscard]] Cost cost(const Load& load) const override {
    constexpr double kNormalizingAndRotating = 3;
    constexpr double kStoringScore = 12;
    const Index heads = heads_.queries.size();
    const Index pool_rate = op_.pooled ? op_.pooled->rate : 0;
    Index scratch = 0;
    Index launches = 0;
    double pairs = 0;
    bool stores_scores = false;
    for (const Batch& batch : load.batches.all) {
      if (!load.is_own(batch)) continue;
      const std::vector<Range> runs = attended_runs(op_, batch);
      const Attention shapes{
          .queries = {.rows = heads * op_.head_size},
          .keys = {.rows = heads_.key_rows},
          .output = {nullptr, heads * op_.value_size, 0, 0, load.position.precision},
          .samples = runs,
          .head_size = op_.head_size,
          .value_size = op_.value_size,
          .pool_rate = pool_rate,
          .all_heads = op_.heads};
      scratch = std::max(scratch, load.position.processor.attention_bytes(shapes));
      stores_scores = load.position.processor.memory() && !is_fused_on_gpu(shapes);
      launches += gpu_attention_launches(shapes) + 2 * ceil_div(std::ssize(runs), kGpuLanes);
      for (const Range run : runs) {
        const Index seen = op_.window > 0 ? std::min(2 * op_.window, run.size()) : run.size();
        pairs += real(run.size()) * real(seen + (pool_rate > 0 ? run.size() / pool_rate : 0)) / 2;
      }
    }
    const SpareRows spare(op_, heads_, load.longest);
    return HeadExchange::cost(load, site_, attention_feeds(op_, load.position.ranks, load.longest))
        .then({load.floats(spare.keys + spare.values + spare.pooled + spare.words), scratch})
        .then(op_.indexer ? selection_cost(load, *op_.indexer) : Cost())
        .add(Phase::kForward, Unit::kKernels, real(launches))
        .add(Phase::kForward, Unit::kAttentionFlops,
             2 * real(heads * (op_.head_size + op_.value_size)) * pairs)
        .add(Phase::kForward, Unit::kValues,
             stores_scores ? kStoringScore * real(heads) * pairs : 0)
        .add(Phase::kForward, Unit::kValues,
             kNormalizingAndRotating *
                 load.values(heads * op_.head_size + heads_.key_rows + heads_.value_rows));
  }

  void run(const SitePass& pass) const override {
    if (!pass.batches.empty()) AttentionPass(pass, site_, op_).run();
  }

 private:
  const AttentionOp& op_;
  OwnHeads heads_;
};

}  // namespace

Index cached_rows(const AttentionOp& op, int rank, int ranks) {
  const OwnHeads heads(op, rank, ranks);
  return heads.key_rows + heads.value_rows;
}

CacheObserver::CacheObserver(Worker worker, const AttentionOp& op)
    : keys(worker, OwnHeads(op, worker.cluster.rank(), worker.cluster.size()).key_rows),
      values(worker, OwnHeads(op, worker.cluster.rank(), worker.cluster.size()).value_rows) {}

std::unique_ptr<OpRunner> make_runner(ShardedSite site, const AttentionOp& op) {
  return std::make_unique<AttentionRunner>(std::move(site), op);
}

}  // namespace shardpress
