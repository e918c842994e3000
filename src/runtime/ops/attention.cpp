// Attention, with GQA or MLA. The projections are sharded by tile and the output by query head, so
// rows travel in between: one batch does so while the one before it is attended.

#include "runtime/ops/attention.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "device/kernels/kernel.h"
#include "runtime/ops/op.h"

namespace shardpress {
namespace {

/// `kExpanded` is what MLA's layer gives: NoPE keys and values, head by head.
enum Role : std::uint8_t { kQueries, kKeys, kValues, kExpanded };
using RowsByRole = std::array<Range, 4>;

/// The rows that a rank's query heads use.
RowsByRole rows_needed(const AttentionOp& op, int rank, int ranks) {
  const Range queries = Partition(op.heads, 1, ranks).of(rank);
  const Index group = op.heads / op.kv_heads;
  const Range kv =
      queries.empty() ? Range() : Range{queries.begin / group, ceil_div(queries.end, group)};
  const Index expanded = op.is_latent ? op.rope.value().offset + op.value_size : 0;
  return {queries.scaled(op.head_size), kv.scaled(op.head_size), kv.scaled(op.value_size),
          kv.scaled(expanded)};
}

Index longest_sample(Batches batches) {
  Index longest = 0;
  for (const Batch& batch : batches) {
    for (const Range sample : batch.samples) longest = std::max(longest, sample.size());
  }
  return longest;
}

/// The sines or cosines of RoPE, as [frequencies, positions].
template <class Wave>
std::vector<float> tabulate(const Rope& rope, Index positions, const Wave& wave) {
  std::vector<float> table;
  table.reserve(rope.frequencies.size() * positions);
  for (const float frequency : rope.frequencies) {
    for (Index position = 0; position < positions; ++position) {
      const float angle = static_cast<float>(position) * frequency;
      table.push_back(static_cast<float>(wave(angle)) * rope.amplitude);
    }
  }
  return table;
}

/// A rank's rows of each projection start at an aligned row of one buffer.
Index projected_rows(const std::vector<Partition>& projections, int rank) {
  Index rows = 0;
  for (const Partition& each : projections) rows += round_up(each.of(rank).size(), kRowAlignment);
  return rows;
}

Index total_rows(const RowsByRole& needed) {
  return needed[kQueries].size() + needed[kKeys].size() + needed[kValues].size() +
         needed[kExpanded].size();
}

/// The buffers of one pass, for two batches.
class AttentionPass {
 public:
  AttentionPass(const SitePass& pass, const AttentionOp& op, std::vector<Partition> projections)
      : pass_(pass),
        device_(pass.worker.device),
        rank_(pass.worker.cluster.rank()),
        op_(op),
        projections_(std::move(projections)) {
    const int ranks = pass.worker.cluster.size();
    for (int rank = 0; rank < ranks; ++rank) needed_.push_back(rows_needed(op, rank, ranks));
    const Index tokens = widest(pass.batches);
    for (Slot& slot : slots_) {
      slot.projections = padded_buffer(device_, projected_rows(projections_, rank_), tokens);
      slot.heads = padded_buffer(device_, total_rows(needed_[rank_]), tokens);
    }
  }

  /// Collective. Projects a batch, and starts sending the rows to the ranks whose heads need them.
  void send(const SiteBatch& batch) {
    const std::vector<Matrix> own = own_projections(batch.number);
    const auto fetch = [&](Role role, std::size_t layer, Index rows_before) {
      const auto wanted = [&](int rank) { return needed_[rank][role].shifted(rows_before); };
      slots_[batch.number % 2].transfers.push_back(fetch_rows(
          pass_.worker, projections_[layer], own[layer], wanted, received(role, batch.number)));
    };
    if (op_.is_latent) {
      device_.launch(Combine{pass_.store(kInner).read(batch.number), {}, 0, own.front()});
      batch.project({own.back()}, 0);
      fetch(kQueries, 0, 0);
      fetch(kExpanded, 1, 0);
      return share_rope_key(batch);
    }
    batch.project(own, 0);
    const bool is_fused = own.size() == 1;
    fetch(kQueries, 0, 0);
    fetch(kKeys, is_fused ? 0 : 1, is_fused ? op_.heads * op_.head_size : 0);
    fetch(kValues, is_fused ? 0 : 2, is_fused ? (op_.heads + op_.kv_heads) * op_.head_size : 0);
  }

  /// Collective. Attends with this rank's heads, once their rows have arrived.
  void attend(Index number) {
    const Batch& batch = pass_.batches[number];
    const Range heads{needed_[rank_][kQueries].begin / op_.head_size,
                      needed_[rank_][kQueries].end / op_.head_size};
    const Operand output = pass_.store(kInner).write(number, heads.size() * op_.value_size);
    for (const Completion& wait : std::exchange(slots_[number % 2].transfers, {})) wait();
    unpack_latent(number);
    const Matrix queries = received(kQueries, number);
    const Matrix keys = received(kKeys, number);
    const Matrix values = received(kValues, number);
    normalize_and_rotate(queries, op_.query_norm, batch);
    normalize_and_rotate(keys, op_.key_norm, batch);
    if (pass_.cache != nullptr) {
      pass_.cache->keys.add(keys, batch.part);
      pass_.cache->values.add(values, batch.part);
    }
    if (const auto& quantizer = pass_.block.key_quantizer)
      device_.launch(QuantizeActivations{keys, keys, *quantizer});
    if (const auto& quantizer = pass_.block.value_quantizer)
      device_.launch(QuantizeActivations{values, values, *quantizer});

    const Index group_size = op_.heads / op_.kv_heads;
    device_.attend({.queries = queries,
                    .keys = keys,
                    .values = values,
                    .output = output,
                    .samples = batch.samples,
                    .head_size = op_.head_size,
                    .group_size = group_size,
                    .first_in_group = heads.begin % group_size,
                    .window = op_.window,
                    .score_scale = op_.score_scale,
                    .value_size = op_.value_size});
  }

 private:
  struct Slot {
    Buffer<float> projections;
    Buffer<float> heads;
    std::vector<Completion> transfers;
  };

  [[nodiscard]] Matrix rows_of(const Buffer<float>& buffer, Range rows, Index batch) const {
    return padded_view(buffer, rows.end, pass_.batches[batch].size()).row_range(rows);
  }

  [[nodiscard]] std::vector<Matrix> own_projections(Index batch) const {
    std::vector<Matrix> matrices;
    Range rows;
    for (const Partition& each : projections_) {
      rows = Range{0, each.of(rank_).size()}.shifted(round_up(rows.end, kRowAlignment));
      matrices.push_back(rows_of(slots_[batch % 2].projections, rows, batch));
    }
    return matrices;
  }

  [[nodiscard]] Matrix received(Role role, Index batch) const {
    Range rows;
    for (int each = 0; each <= role; ++each)
      rows = {rows.end, rows.end + needed_[rank_][each].size()};
    return rows_of(slots_[batch % 2].heads, rows, batch);
  }

  /// Gives each of this rank's MLA heads the RoPE key, which ends the site's input.
  void share_rope_key(const SiteBatch& batch) const {
    const Matrix keys = received(kKeys, batch.number);
    if (keys.rows == 0) return;
    const Index nope = op_.rope.value().offset;
    const Index size = op_.head_size - nope;
    device_.launch(CopyRuns{
        batch.input.floats().row_range({batch.input.rows - size, batch.input.rows}),
        keys.row_range({nope, keys.rows}), keys.rows / op_.head_size, size, 0, op_.head_size});
  }

  void unpack_latent(Index batch) const {
    const Matrix expanded = received(kExpanded, batch);
    if (expanded.rows == 0) return;
    const Index nope = op_.rope.value().offset;
    const Index step = nope + op_.value_size;
    const Index heads = expanded.rows / step;
    device_.launch(CopyRuns{expanded, received(kKeys, batch), heads, nope, step, op_.head_size});
    device_.launch(CopyRuns{expanded.row_range({nope, expanded.rows}), received(kValues, batch),
                            heads, op_.value_size, step, op_.value_size});
  }

  void normalize_and_rotate(Matrix heads, const std::optional<NormSpec>& norm,
                            const Batch& batch) const {
    if (norm) pass_.block.norm(*norm).apply(device_, heads, heads);
    if (!op_.rope) return;
    const RopeTable& table = *std::ranges::find(pass_.ropes, *op_.rope, &RopeTable::rope);
    const Index pairs = std::ssize(op_.rope->frequencies);
    const Index positions = table.cosines.size() / pairs;
    for (const Range sample : batch.samples) {
      device_.launch(ApplyRope{heads.column_range(sample),
                               dense_view(table.cosines, pairs, positions),
                               dense_view(table.sines, pairs, positions), op_.head_size,
                               op_.rope->offset, op_.rope->interleaved});
    }
  }

  const SitePass& pass_;
  Backend& device_;
  int rank_;
  const AttentionOp& op_;
  std::vector<Partition> projections_;
  /// For each rank.
  std::vector<RowsByRole> needed_;
  std::array<Slot, 2> slots_;
};

class AttentionRunner : public OpRunner {
 public:
  AttentionRunner(ShardedSite site, const AttentionOp& op) : OpRunner(std::move(site)), op_(op) {}

  [[nodiscard]] std::vector<std::pair<ValueId, Partition>> writes() const override {
    return {{kInner, {op_.heads * op_.value_size, op_.value_size, site_.sharding.ranks()}}};
  }

  [[nodiscard]] Cost cost(const Load& load) const override {
    constexpr double kCopyingAndRotating = 4;
    const RankPosition& position = load.position;
    const RowsByRole needed = rows_needed(op_, position.rank, position.ranks);
    const Index heads = needed[kQueries].size() / op_.head_size;
    Index scratch = 0;
    double pairs = 0;
    for (const Batch& batch : load.batches.all) {
      if (!load.is_own(batch)) continue;
      const Attention shapes{.queries = {.rows = needed[kQueries].size()},
                             .keys = {.rows = needed[kKeys].size()},
                             .output = {nullptr, heads * op_.value_size, 0, 0, position.precision},
                             .samples = batch.samples,
                             .head_size = op_.head_size,
                             .value_size = op_.value_size};
      scratch = std::max(scratch, position.processor.attention_bytes(shapes));
      for (const Range sample : batch.samples) {
        const Index seen = op_.window > 0 ? std::min(2 * op_.window, sample.size()) : sample.size();
        pairs += real(sample.size()) * real(seen) / 2;
      }
    }
    const Index projected = projected_rows(projections(), position.rank);
    return Cost{.scratch = scratch + load.floats(2 * (projected + total_rows(needed)))}
        .add(Phase::kForward, Unit::kAttentionFlops,
             2 * real(heads * (op_.head_size + op_.value_size)) * pairs)
        .add(Phase::kForward, Unit::kValues, kCopyingAndRotating * load.values(projected))
        .add(Phase::kForward, Unit::kGatheredBytes,
             load.gathered(load.values(projected * kFloatBytes)));
  }

  void run(const SitePass& pass) const override {
    if (pass.batches.empty()) return;
    AttentionPass attention(pass, op_, projections());
    pass.for_each_batch([&](const SiteBatch& batch) {
      attention.send(batch);
      if (batch.number > 0) attention.attend(batch.number - 1);
    });
    attention.attend(std::ssize(pass.batches) - 1);
  }

 private:
  /// The site's layers. In MLA the queries come first, as the first layer of an earlier site.
  [[nodiscard]] std::vector<Partition> projections() const {
    if (!op_.is_latent) return site_.layers;
    return {site_.sharding.features(op_.heads * op_.head_size), site_.layers.front()};
  }

  const AttentionOp& op_;
};

Index rows_of_rank(Worker worker, const AttentionOp& op, Role role) {
  return rows_needed(op, worker.cluster.rank(), worker.cluster.size())[role].size();
}

}  // namespace

RopeTable::RopeTable(Backend& device, const Rope& kind, Batches batches)
    : rope(kind),
      cosines(device,
              tabulate(kind, longest_sample(batches), [](double x) { return std::cos(x); })),
      sines(device, tabulate(kind, longest_sample(batches), [](double x) { return std::sin(x); })) {
}

CacheObserver::CacheObserver(Worker worker, const AttentionOp& op)
    : keys(worker, rows_of_rank(worker, op, kKeys)),
      values(worker, rows_of_rank(worker, op, kValues)) {}

std::unique_ptr<OpRunner> make_runner(ShardedSite site, const AttentionOp& op) {
  return std::make_unique<AttentionRunner>(std::move(site), op);
}

}  // namespace shardpress
