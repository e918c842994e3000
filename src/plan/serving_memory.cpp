#include "plan/serving_memory.h"

#include <fmt/format.h>

#include "base/strings.h"
#include "plan/resolve.h"
#include "plan/serving.h"

namespace shardpress {

namespace {

// The cards that share a tensor. Each has a whole copy of what engines do not split.
Index cards_sharing(const PlannedTensor& tensor, const StoredModel& model, Index cards) {
  const std::string& name = tensor.whole;
  const bool is_end =
      model.is_described()
          ? name == model.architecture().head || name == model.architecture().embedding
          : name.find("embed_tokens") != name.npos || name.find("lm_head") != name.npos;
  if (is_end || !experts_of(name).empty() || looks_like_fused_experts(name, tensor.shape))
    return cards;
  const LinearSpec linear{module_of(name), 0, 0};
  const Target target = served_as(linear, cards, model.inventory().kv_heads);
  return target.row_slices * target.column_slices;
}

}  // namespace

ServingMemory::ServingMemory(const Job& job, const StoredModel& model, const Plan& plan)
    : cards(job.serve_tp) {
  for (const PlannedShard& shard : plan.all_shards()) {
    for (const PlannedTensor& tensor : shard.tensors)
      card_bytes += ceil_div(tensor.bytes(), cards_sharing(tensor, model, cards));
  }
  if (plan.exported) card_bytes = ceil_div(plan.tensor_bytes(), cards);
  if (const std::optional<Architecture> served =
          describe_for_serving(model.checkpoint().config(), count_tensors(model.logical())))
    cache = serving_cache(*served, plan.method.fp8_kv_cache);
}

std::string ServingMemory::describe_weights() const {
  return fmt::format("{} of weights on {}", format_bytes(card_bytes),
                     cards > 1 ? fmt::format("each of {} cards", cards) : "one card");
}

std::string ServingMemory::describe_cache() const {
  const auto [token_bytes, sequence_bytes] = cache.value();
  return format_bytes(token_bytes) + " a token" +
         (sequence_bytes > 0 ? ", and " + format_bytes(sequence_bytes) + " a sequence" : "");
}

}  // namespace shardpress
