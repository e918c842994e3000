#include "job/quantization_summary.h"

namespace shardpress {
namespace {

constexpr std::string_view kWeightSuffix = ".weight";

// A loader takes any linear module that is not listed to be quantized. So list the head, and every
// matrix that stays dense and is not known to be something else.
std::vector<std::string> list_dense_modules(const StoredModel& model, const Plan& plan,
                                            const PlannedTensors& tensors) {
  std::set<std::string> modules{"lm_head"};
  for (const auto& [name, tensor] : tensors) {
    if (tensor.shape.size() != 2 || !name.ends_with(kWeightSuffix)) continue;
    const std::string module = name.substr(0, name.size() - kWeightSuffix.size());
    // The plan has a layout for any name that the job does not ignore, even a router's.
    if (tensor.is_computed() && plan.layout_of(module)) continue;
    if (model.inventory().by_names || name != model.architecture().embedding)
      modules.insert(module);
  }
  return {modules.begin(), modules.end()};
}

// One for each way of storing, in the order of the layers.
std::vector<QuantizationSummary::Group> list_groups(const Plan& plan, const Inventory& model) {
  std::vector<QuantizationSummary::Group> groups;
  for (const LinearSpec* linear : model.linears()) {
    const std::optional<QuantizedLayout> layout = plan.layout_of(linear->module);
    if (!layout) continue;
    auto group = std::ranges::find(groups, *layout, &QuantizationSummary::Group::layout);
    if (group == groups.end()) group = groups.insert(group, {*layout});
    const Quantization& own = *plan.method.quantization_of(linear->module);
    if (own.gptq && own.factoring.activation_order) group->activation_order = true;
    group->modules.push_back(linear->module);
  }
  return groups;
}

}  // namespace

std::optional<QuantizationSummary> summarize_quantization(const StoredModel& model,
                                                          const Plan& plan,
                                                          const PlannedTensors& tensors) {
  if (plan.format == Format::kDense) return std::nullopt;
  QuantizationSummary summary{list_groups(plan, model.inventory()),
                              list_dense_modules(model, plan, tensors), plan.method.fp8_kv_cache};
  if (!model.inventory().by_names) return summary;
  std::vector<std::string> modules = summary.ignore;
  for (const LinearSpec* linear : model.inventory().linears()) modules.push_back(linear->module);
  summary.names = LoaderNames(modules);
  return summary;
}

}  // namespace shardpress
