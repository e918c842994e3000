// What the families with mixtures of experts have in common.

#include <fmt/core.h>
#include "models/families.h"

namespace shardpress {
namespace {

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
  if (rule.top_k > shape.experts / rule.groups * rule.kept_groups) {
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

}  // namespace shardpress
