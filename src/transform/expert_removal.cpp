#include "transform/expert_removal.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "transform/model_views.h"

namespace shardpress {
namespace {

Index group_size_of(const MixtureSpec& mixture) {
  return std::ssize(mixture.experts) / mixture.rule.groups;
}

Index dropped_in_group(const MixtureSpec& mixture, double share) {
  // Lets 0.333 stand for a third.
  constexpr double kTolerance = 0.01;
  return static_cast<Index>(share * static_cast<double>(group_size_of(mixture)) + kTolerance);
}

InputError cannot_remove(const StoredModel& model, const std::string& why) {
  return {model.checkpoint().folder(),
          fmt::format("a '{}' model cannot lose experts: {}", model.architecture().family, why),
          "remove 'prune_experts'"};
}

class ExpertRemover {
 public:
  explicit ExpertRemover(const StoredModel& model)
      : model_(model), result_{stored_view(model)}, rest_(std::move(result_.model.tensors)) {
    result_.model.tensors.clear();
  }

  Transformed run(const KeptExperts& kept) && {
    for (const BlockSpec& block : model_.architecture().blocks) {
      if (block.mixture) cut_mixture(*block.mixture, kept.at(block.name()));
    }
    for (const auto& [name, tensor] : rest_) {
      if (!tower_of(name).empty() ||
          (experts_of(name).empty() && !looks_like_fused_experts(name, tensor.shape)))
        continue;
      throw cannot_remove(model_, fmt::format("calibration does not run those of '{}'", name));
    }
    result_.model.tensors.merge(rest_);
    const Index before = std::ssize(model_.architecture().mixture()->experts);
    const Index after = std::ssize(kept.begin()->second);
    declare_count(before, after);
    result_.notes.push_back(fmt::format(
        "each mixture keeps {} of its {} experts, which are numbered anew", after, before));
    return std::move(result_);
  }

 private:
  // Takes a tensor with a row, or else an entry, for each expert.
  void select(const std::string& logical, Index experts, const std::vector<Index>& kept) {
    const LogicalTensor& tensor = *model_.logical().find(logical);
    const std::string& name = tensor.stored.front();
    if (tensor.stored.size() > 1)
      throw cannot_remove(model_, "its '" + logical + "' is compressed");
    const LazyTensor whole = rest_.extract(name).mapped();
    const LazyTensor by_row = reshaped(whole, {experts, whole.elements() / experts});
    std::vector<LazyTensor> rows;
    rows.reserve(kept.size());
    for (const Index expert : kept) rows.push_back(rows_of(by_row, {expert, expert + 1}));
    std::vector<Index> shape = whole.shape;
    *std::ranges::find(shape, experts) = std::ssize(kept);
    result_.model.add(name, reshaped(stack_rows(std::move(rows)), shape));
    result_.rewritten.insert(name);
  }

  void renumber(const MixtureSpec& mixture, const std::vector<Index>& kept) {
    for (Index number = 0; number < std::ssize(mixture.experts); ++number) {
      const std::string& prefix = mixture.experts[number].prefix;
      const auto place = std::ranges::find(kept, number);
      for (auto entry = rest_.lower_bound(prefix);
           entry != rest_.end() && entry->first.starts_with(prefix); entry = rest_.erase(entry)) {
        result_.rewritten.insert(entry->first);
        if (place == kept.end()) continue;
        result_.model.add(
            mixture.experts[place - kept.begin()].prefix + entry->first.substr(prefix.size()),
            entry->second);
      }
    }
  }

  void cut_mixture(const MixtureSpec& mixture, const std::vector<Index>& kept) {
    const Index experts = std::ssize(mixture.experts);
    select(mixture.router, experts, kept);
    for (const auto* tensor : {&mixture.bias, &mixture.logit_bias, &mixture.expert_scales}) {
      if (*tensor) select((*tensor)->name, experts, kept);
    }
    const std::string module = experts_of(mixture.experts.front().prefix + "weight");
    for (const FusedMixture& fused : model_.logical().mixtures()) {
      if (fused.module != module) continue;
      for (const FusedTensor& tensor : fused.stored) select(tensor.name, experts, kept);
    }
    renumber(mixture, kept);
  }

  void declare_count(Index before, Index after) {
    bool is_declared = false;
    for_each_text_config(result_.model.config, [&](Json& config) {
      for (const char* key :
           {"num_experts", "num_local_experts", "n_routed_experts", "moe_num_experts"}) {
        if (config.value(key, Json()) != before) continue;
        config[key] = after;
        is_declared = true;
      }
    });
    if (is_declared) return;
    throw InputError(model_.checkpoint().folder() / kConfigName,
                     "does not state the count of experts",
                     fmt::format("add the family's key for it, with the value {}", before));
  }

  const StoredModel& model_;
  Transformed result_;
  /// The source's tensors that no mixture has taken so far.
  TensorMap rest_;
};

}  // namespace

std::vector<Index> best_experts(const MixtureSpec& mixture, double dropped_share,
                                const std::vector<double>& scores) {
  std::vector<Index> kept;
  for_each_piece({0, std::ssize(mixture.experts)}, group_size_of(mixture), [&](Range group) {
    std::vector<Index> order(group.size());
    std::iota(order.begin(), order.end(), group.begin);
    std::ranges::stable_sort(order, std::greater(), [&](Index expert) { return scores[expert]; });
    kept.insert(kept.end(), order.begin(), order.end() - dropped_in_group(mixture, dropped_share));
  });
  std::ranges::sort(kept);
  return kept;
}

void check_expert_removal(const StoredModel& model, double dropped_share,
                          const std::string& where) {
  const MixtureSpec* mixture = model.architecture().mixture();
  if (mixture == nullptr) throw cannot_remove(model, "it has no routed ones");
  for (const BlockSpec& block : model.architecture().blocks) {
    if (!block.mixture || !block.mixture->hash_table) continue;
    throw cannot_remove(model, block.mixture->hash_table->name + " binds each token to some");
  }
  const RouterRule& rule = mixture->rule;
  const Index size = group_size_of(*mixture);
  // A group is rated by its best two.
  const Index least =
      std::max<Index>(ceil_div(rule.top_k, rule.kept_groups), rule.groups > 1 ? 2 : 1);
  const Index dropped = dropped_in_group(*mixture, dropped_share);
  if (dropped > 0 && size - dropped >= least) return;
  if (size == least) throw cannot_remove(model, "its router needs them all");
  const auto share_of = [&](Index count) {
    return static_cast<double>(count) / static_cast<double>(size);
  };
  throw InputError(
      where,
      fmt::format("'prune_experts.fraction' is {}, which drops {} of the {} experts in each {}{}",
                  dropped_share, dropped, size, rule.groups > 1 ? "group" : "block",
                  dropped > 0 ? fmt::format(", and the router needs {}", least) : ""),
      fmt::format("choose one from {:.4g} to {:.4g}", share_of(1), share_of(size - least)));
}

Transformed remove_experts(const StoredModel& model, const KeptExperts& kept) {
  return ExpertRemover(model).run(kept);
}

}  // namespace shardpress
