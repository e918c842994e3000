#include "runtime/footprint.h"

#include <algorithm>
#include "runtime/embedding.h"
#include "runtime/head.h"
#include "runtime/routing.h"

namespace shardpress {
namespace {

constexpr Index kFloatBytes = 4;
// Covers all that has an entry for each row or column: biases, norms, statistics and orders.
constexpr Index kBytesPerFeature = 64 + kParts * sizeof(FeatureStatistic);

Index most_lent(const Architecture& model) {
  return Lending::of(model).count + Lending::kHeldOutCount;
}

}  // namespace

Footprint::Footprint(const RankPosition& position, const Architecture& model, Batches batches)
    : position_(position),
      model_(model),
      sharding_(position, model),
      batches_(batches),
      widest_(shardpress::widest(batches)),
      all_tokens_(count_tokens(batches)),
      attention_scratch_(attention_scratch()) {
  for (const Batch& batch : batches) {
    if (batch.part * position.groups / kParts != position.group) continue;
    tokens_ += batch.size();
    padded_tokens_ += padded_stride(batch.size());
  }
}

Index Footprint::own(const Partition& partition) const {
  return partition.of(position_.rank).size();
}

StoreBytes Footprint::store(Index features, Precision precision) const {
  return {features * padded_tokens_ * bytes_per_value(precision),
          ActivationStore::kSlots * padded_bytes(features, widest_, precision)};
}

StoreBytes Footprint::residual() const {
  return store(own(sharding_.residual()), Precision::kFloat32);
}

StoreBytes Footprint::mixture_inputs() const {
  return store(model_.mixture() != nullptr ? own(sharding_.residual()) : 0, position_.precision);
}

Index Footprint::block(const BlockSpec& block) const {
  // A router is read in float32, and then converted.
  Index bytes = 2 * padded_bytes(std::ssize(block.experts()), model_.hidden);
  sharding_.for_each_linear(block,
                            [&](Site /*site*/, const LinearSpec& linear, const Partition& rows) {
                              bytes += own(rows) * linear.columns * kFloatBytes +
                                       std::max(own(rows), linear.columns) * kBytesPerFeature;
                            });
  return bytes;
}

Index Footprint::read_ahead(std::span<const BlockSpec> blocks) const {
  return position_.processor.memory() ? this->blocks(blocks) / 2 : 0;
}

Index Footprint::blocks(std::span<const BlockSpec> blocks) const {
  Index most = 0;
  for (const BlockSpec& each : blocks) most = std::max(most, block(each));
  return position_.processor.memory() ? 2 * most : most;
}

Index Footprint::embedding() const {
  const Index table = std::max(model_.vocabulary, model_.position_embedding ? widest_ : 0);
  const Index rows = std::min({table, tokens_, rows_embedded_at_once(model_)}) + 1;
  return (rows * own(sharding_.residual()) + widest_) * kFloatBytes;
}

Index Footprint::attention_scratch() const {
  const Index heads = sharding_.query_heads(position_.rank).size();
  Index scratch = 0;
  for (const Batch& batch : batches_) {
    const Attention shapes{
        .queries = {.rows = heads * model_.head_size},
        .keys = {.rows = sharding_.shared_heads(position_.rank).size() * model_.head_size},
        .output = {nullptr, heads * model_.value_size, 0, 0, position_.precision},
        .samples = batch.samples,
        .head_size = model_.head_size,
        .value_size = model_.value_size};
    scratch = std::max(scratch, position_.processor.attention_bytes(shapes));
  }
  return scratch;
}

Index Footprint::executor(std::span<const BlockSpec> blocks) const {
  const ExecutorShape shape = ExecutorShape::of(position_, model_, blocks);
  const Index attention = blocks.front().is_expert()
                              ? 0
                              : AttentionStage::float_rows(sharding_, model_, position_.rank);
  return floats(attention + shape.values + shape.multiplier + shape.assembled) +
         operands(shape.normalized) + 2 * shape.gathered_bytes * padded_stride(widest_);
}

StoreBytes Footprint::sweeper_streams() const {
  const ExecutorShape shape = ExecutorShape::of(position_, model_, model_.blocks);
  StoreBytes bytes = store(shape.inner, position_.precision);
  return bytes += store(shape.query_latent + shape.cache_latent, Precision::kFloat32);
}

Index Footprint::advancing(const BlockSpec& block, Site site) const {
  Index bytes = site == kAttentionInput || site == kCacheLatent ? attention_scratch_ : 0;
  const std::vector<Partition> partitions = sharding_.linears(block, site);
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const Index columns = block.linears[site][i].columns;
    if (needs_copy(columns, position_.precision))
      bytes += padded_bytes(own(partitions[i]), columns, position_.precision);
  }
  return bytes;
}

Index Footprint::quantized_input(std::span<const BlockSpec> blocks) const {
  return operands(ExecutorShape::of(position_, model_, blocks).inputs);
}

Index Footprint::head() const {
  const Partition vocabulary = sharding_.vocabulary();
  const Index summaries = (ceil_div(own(vocabulary), vocabulary.tile()) + 1) * widest_ *
                          static_cast<Index>(sizeof(LogitSummary));
  const Index piece = std::min(rows_per_read(model_.hidden), own(vocabulary));
  return padded_bytes(own(vocabulary), model_.hidden, position_.precision) +
         piece * model_.hidden * kFloatBytes + floats(model_.hidden) + operands(model_.hidden) +
         floats(Head::kTilesAtOnce * vocabulary.tile()) + summaries;
}

Index Footprint::router() const {
  const MixtureSpec* mixture = model_.mixture();
  if (mixture == nullptr) return 0;
  return floats(2 * std::ssize(mixture->experts) + mixture->rule.groups) +
         tokens_ * mixture->rule.top_k * static_cast<Index>(sizeof(Choice));
}

Index Footprint::routing() const {
  const MixtureSpec* mixture = model_.mixture();
  if (mixture == nullptr) return 0;
  // The choices, as they are gathered and then sorted into lists that grow by doubling.
  constexpr Index kCopies = 3;
  const Index choices = tokens_ * mixture->rule.top_k +
                        std::ssize(mixture->experts) * std::min(tokens_, most_lent(model_));
  return kCopies * choices * static_cast<Index>(sizeof(Choice)) +
         std::ssize(mixture->experts) * std::ssize(batches_) * 2 *
             static_cast<Index>(sizeof(Route::Segment) + sizeof(Route::Chunk));
}

Index Footprint::dispatch(WaveShape wave) const {
  const MixtureSpec* mixture = model_.mixture();
  if (mixture == nullptr) return 0;
  const Index experts =
      std::min(std::ssize(mixture->experts), wave.experts * position_.ranks * position_.groups);
  const Index choices = tokens_ * std::min<Index>(experts, mixture->rule.top_k) +
                        experts * std::min(tokens_, most_lent(model_));
  return experts * operands(own(sharding_.residual())) +
         choices * static_cast<Index>(sizeof(Choice));
}

StoreBytes Footprint::expert_streams(Index experts, Index features) const {
  const MixtureSpec* mixture = model_.mixture();
  if (mixture == nullptr) return {};
  // The more experts there are, the more their counts even out.
  const Index even = all_tokens_ * mixture->rule.top_k / std::ssize(mixture->experts);
  const Index tokens = std::max(even, most_lent(model_)) * (4 * experts + 2) / 4;
  const Index padding = experts *
                        std::min(std::ssize(batches_), kParts + 2 * tokens / experts / widest_) *
                        kRowAlignment;
  const Index whole = (tokens + padding) * features * bytes_per_value(position_.precision);
  return {std::min(whole, fullest_expert_streams(experts, features)), experts * operands(features)};
}

Index Footprint::fullest_expert_streams(Index experts, Index features) const {
  const MixtureSpec* mixture = model_.mixture();
  if (mixture == nullptr) return 0;
  constexpr Index kMostPadding = 128;
  const Index tokens =
      all_tokens_ * std::min<Index>(experts, mixture->rule.top_k) +
      experts * (std::min(all_tokens_, most_lent(model_)) + kMostPadding * std::ssize(batches_));
  return tokens * features * bytes_per_value(position_.precision);
}

}  // namespace shardpress
