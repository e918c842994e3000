// What the families with mixtures of experts have in common.

#include <fmt/core.h>
#include "arch/families.h"

namespace shardpress {
namespace {

constexpr std::string_view kFusedGateAndUp = "mlp.experts.gate_up_proj";
constexpr std::string_view kFusedDown = "mlp.experts.down_proj";
constexpr std::string_view kFusedRouter = "mlp.gate.weight";
constexpr std::string_view kFusedBias = "mlp.gate.moe_statics.e_score_correction_bias";

std::string expert_prefix(const std::string& block, const ExpertNames& names, Index expert) {
  return fmt::format("{}{}.experts.{}.", block, names.mixture, expert);
}

std::string router_name(const std::string& block, const ExpertNames& names) {
  return fmt::format("{}{}.gate.weight", block, names.mixture);
}

// Over all blocks, or a few tensors could have the square of their number described.
void check_expert_count(const Fields& config, const TensorNames& tensors, const MixtureShape& shape,
                        const Architecture& model) {
  const auto is_mixed = [](const BlockSpec& block) { return block.mixture.has_value(); };
  const Index mixtures = std::ranges::count_if(model.blocks, is_mixed) + 1;
  if (mixtures * shape.experts <= tensors.count) return;
  throw config.error("model_type",
                     fmt::format("calls for {} experts, and the weights hold fewer", shape.experts),
                     kWrongConfig);
}

void check_rule(const Fields& config, const MixtureShape& shape) {
  const RouterRule& rule = shape.rule;
  if (shape.experts % rule.groups != 0 || rule.kept_groups > rule.groups) {
    throw config.error("n_group", "does not divide the experts, or is less than 'topk_group'",
                       kWrongConfig);
  }
  if (rule.chosen > shape.experts / rule.groups * rule.kept_groups) {
    throw config.error("num_experts_per_tok", "exceeds the experts that can be chosen",
                       kWrongConfig);
  }
}

}  // namespace

MixtureSpec& describe_mixture(const Fields& config, const TensorNames& tensors,
                              const MixtureShape& shape, const Architecture& model,
                              BlockSpec& block) {
  check_expert_count(config, tensors, shape, model);
  check_rule(config, shape);
  for (const Site site : kMlpSites) block.linears[site].clear();
  if (shape.shared_experts > 0) {
    describe_mlp(block.prefix + "mlp.shared_experts.",
                 {shape.hidden, shape.width * shape.shared_experts}, shape.names, block);
  }
  MixtureSpec& mixture = block.mixture.emplace(
      MixtureSpec{.router = router_name(block.prefix, shape.names), .rule = shape.rule});
  mixture.experts.resize(shape.experts);
  for (Index i = 0; i < shape.experts; ++i) {
    BlockSpec& expert = mixture.experts[i];
    expert.prefix = expert_prefix(block.prefix, shape.names, i);
    describe_mlp(expert.prefix, {shape.hidden, shape.width}, shape.names, expert);
  }
  return mixture;
}

Index count_shared_experts(const Fields& config, const std::string& key, Index fallback) {
  const Index count = config.integer(key, fallback);
  config.check_limit(key, count, limits::kSharedExperts, "shared experts");
  return count;
}

std::vector<TensorView> unfuse(const ExpertNames& names, const TensorShape& tensor) {
  const auto block_before = [&](std::string_view end) {
    return tensor.name.substr(0, tensor.name.size() - end.size());
  };
  if (tensor.name.ends_with(kFusedRouter)) {
    const std::string name = router_name(block_before(kFusedRouter), names);
    if (name != tensor.name) return {{{name, tensor.shape}, 0}};
  }
  if (tensor.name.ends_with(kFusedBias))
    return {{{block_before(kFusedBias) + kErnieBias, tensor.shape}, 0}};
  const bool is_down = tensor.name.ends_with(kFusedDown);
  if (tensor.shape.size() != 3 || !(is_down || tensor.name.ends_with(kFusedGateAndUp))) return {};
  const std::vector layers = is_down ? std::vector{names.down} : std::vector{names.gate, names.up};
  if (tensor.shape[1] % std::ssize(layers) != 0) return {};

  const std::string block = block_before(is_down ? kFusedDown : kFusedGateAndUp);
  const std::vector shape{tensor.shape[1] / std::ssize(layers), tensor.shape[2]};
  std::vector<TensorView> views;
  for (Index expert = 0; expert < tensor.shape[0]; ++expert) {
    for (const char* layer : layers) {
      views.push_back({{expert_prefix(block, names, expert) + layer + ".weight", shape},
                       std::ssize(views) * shape[0] * shape[1]});
    }
  }
  return views;
}

}  // namespace shardpress
