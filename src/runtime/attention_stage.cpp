#include "runtime/attention_stage.h"

#include <cmath>

#include "device/kernels/kernel.h"

namespace shardpress {
namespace {

// [frequencies, positions]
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

}  // namespace

std::vector<std::pair<Site, std::size_t>> attention_layers(const BlockSpec& block) {
  if (block.has(kCacheLatent))
    return {{block.has(kQueryLatent) ? kQueryLatent : kAttentionInput, 0}, {kCacheLatent, 0}};
  std::vector<std::pair<Site, std::size_t>> layers;
  while (layers.size() < block.linears[kAttentionInput].size())
    layers.emplace_back(kAttentionInput, layers.size());
  return layers;
}

std::array<Range, 4> AttentionStage::rows_needed(const Sharding& sharding,
                                                 const Architecture& model, int rank) {
  const Range shared = sharding.shared_heads(rank);
  const Index expanded =
      model.has_latent_attention() ? model.rope.value().offset + model.value_size : 0;
  return {sharding.query_heads(rank).scaled(model.head_size), shared.scaled(model.head_size),
          shared.scaled(model.value_size), shared.scaled(expanded)};
}

Index AttentionStage::projected_rows(const Sharding& sharding, const Architecture& model,
                                     int rank) {
  const BlockSpec& block = model.blocks.front();
  Index rows = 0;
  for (const auto& [site, place] : attention_layers(block)) {
    rows += round_up(sharding.linears(block, site)[place].of(rank).size(), kRowAlignment);
  }
  return rows;
}

Index AttentionStage::float_rows(const Sharding& sharding, const Architecture& model, int rank) {
  Index rows = projected_rows(sharding, model, rank);
  for (const Range needed : rows_needed(sharding, model, rank)) rows += needed.size();
  return 2 * rows + (model.rope ? 2 * std::ssize(model.rope->frequencies) : 0);
}

AttentionStage::AttentionStage(Worker worker, const Architecture& model, Batches batches)
    : worker_(worker), model_(model), batches_(batches), sharding_(worker, model) {
  const Index tokens = widest(batches);
  if (model.rope) {
    cosines_ =
        Buffer(worker.device, tabulate(*model.rope, tokens, [](double x) { return std::cos(x); }));
    sines_ =
        Buffer(worker.device, tabulate(*model.rope, tokens, [](double x) { return std::sin(x); }));
  }
  for (int rank = 0; rank < worker.cluster.size(); ++rank)
    needed_.push_back(rows_needed(sharding_, model, rank));
  Index needed = 0;
  for (const Range rows : needed_[worker.cluster.rank()]) needed += rows.size();
  for (Slot& slot : slots_) {
    slot.projections = padded_buffer(
        worker.device, projected_rows(sharding_, model, worker.cluster.rank()), tokens);
    slot.heads = padded_buffer(worker.device, needed, tokens);
  }
}

CacheObserver AttentionStage::make_observer() const {
  const std::array<Range, 4>& own = needed_[worker_.cluster.rank()];
  return {FeatureObserver(worker_, own[kKeys].size()),
          FeatureObserver(worker_, own[kValues].size())};
}

Matrix AttentionStage::received(Role role, Index batch) const {
  Range rows;
  for (int each = 0; each <= role; ++each)
    rows = {rows.end, rows.end + needed_[worker_.cluster.rank()][each].size()};
  return padded_view(slots_[batch % 2].heads, rows.end, batches_[batch].size()).row_range(rows);
}

std::vector<Matrix> AttentionStage::projections(const Block& block, Index batch) const {
  std::vector<Matrix> matrices;
  Range rows;
  for (const auto& [site, place] : attention_layers(*block.spec)) {
    rows =
        Range{0, block.linears[site][place].rows.size()}.shifted(round_up(rows.end, kRowAlignment));
    matrices.push_back(padded_view(slots_[batch % 2].projections, rows.end, batches_[batch].size())
                           .row_range(rows));
  }
  return matrices;
}

void AttentionStage::send(const Block& block, Index batch, Matrix turning) {
  const auto layers = attention_layers(*block.spec);
  const std::vector<Matrix> own = projections(block, batch);
  const auto fetch = [&](Role role, std::size_t layer, Index rows_before) {
    const Linear& linear = block.linears[layers[layer].first][layers[layer].second];
    const auto wanted = [&](int rank) { return needed_[rank][role].shifted(rows_before); };
    slots_[batch % 2].transfers.push_back(
        fetch_rows(worker_, linear.partition, own[layer], wanted, received(role, batch)));
  };
  fetch(kQueries, 0, 0);
  if (model_.has_latent_attention()) {
    fetch(kExpanded, 1, 0);
    const Matrix keys = received(kKeys, batch);
    if (keys.rows == 0) return;
    worker_.device.launch(
        CopyRuns{turning, keys.row_range({model_.head_size - turning.rows, keys.rows}),
                 keys.rows / model_.head_size, turning.rows, 0, model_.head_size});
  } else if (layers.size() == 1) {
    fetch(kKeys, 0, model_.heads * model_.head_size);
    fetch(kValues, 0, (model_.heads + model_.kv_heads) * model_.head_size);
  } else {
    fetch(kKeys, 1, 0);
    fetch(kValues, 2, 0);
  }
}

void AttentionStage::unpack_latent(Index batch) const {
  const Matrix expanded = received(kExpanded, batch);
  if (expanded.rows == 0) return;
  const Index still = model_.rope.value().offset;
  const Index step = still + model_.value_size;
  const Index heads = expanded.rows / step;
  worker_.device.launch(
      CopyRuns{expanded, received(kKeys, batch), heads, still, step, model_.head_size});
  worker_.device.launch(CopyRuns{expanded.row_range({still, expanded.rows}),
                                 received(kValues, batch), heads, model_.value_size, step,
                                 model_.value_size});
}

void AttentionStage::place(Matrix heads, const std::optional<Norm>& norm,
                           const Batch& batch) const {
  if (norm) norm->apply(worker_.device, heads, heads);
  if (!model_.rope) return;
  const Index pairs = std::ssize(model_.rope->frequencies);
  const Index positions = cosines_.size() / pairs;
  for (const Range sample : batch.samples) {
    worker_.device.launch(ApplyRope{heads.column_range(sample),
                                    dense_view(cosines_, pairs, positions),
                                    dense_view(sines_, pairs, positions), model_.head_size,
                                    model_.rope->offset, model_.rope->interleaved});
  }
}

void AttentionStage::quantize(Matrix heads,
                              const std::optional<ActivationQuantizer>& quantizer) const {
  if (!quantizer) return;
  worker_.device.launch(QuantizeActivations{heads, heads, *quantizer});
}

void AttentionStage::attend(const Block& block, Index batch, Operand output,
                            CacheObserver* observer) {
  for (const Completion& wait : std::exchange(slots_[batch % 2].transfers, {})) wait();
  unpack_latent(batch);
  const Matrix queries = received(kQueries, batch);
  const Matrix keys = received(kKeys, batch);
  const Matrix values = received(kValues, batch);
  place(queries, block.query_norm, batches_[batch]);
  place(keys, block.key_norm, batches_[batch]);
  if (observer != nullptr) {
    observer->keys.add(keys, batches_[batch].part);
    observer->values.add(values, batches_[batch].part);
  }
  quantize(keys, block.key_quantizer);
  quantize(values, block.value_quantizer);

  const Index group_size = model_.heads / model_.kv_heads;
  const Index first_head = sharding_.query_heads(worker_.cluster.rank()).begin;
  worker_.device.attend({.queries = queries,
                         .keys = keys,
                         .values = values,
                         .output = output,
                         .samples = batches_[batch].samples,
                         .head_size = model_.head_size,
                         .group_size = group_size,
                         .first_in_group = first_head % group_size,
                         .window = block.spec->window,
                         .score_scale = block.spec->score_scale,
                         .value_size = model_.value_size});
}

}  // namespace shardpress
