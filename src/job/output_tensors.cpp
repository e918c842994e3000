#include "job/output_tensors.h"

#include "arch/tensor_names.h"
#include "compress/smoothing.h"

namespace shardpress {
namespace {

constexpr std::string_view kWeightSuffix = ".weight";

// The tensors that a cast applies to, and that must be finite. A mask need not be, and a 16-bit
// model keeps a few tensors in float32 on purpose.
std::set<std::string> list_parameters(const StoredModel& model) {
  std::set<std::string> names;
  for (const LinearSpec* linear : model.inventory().linears()) names.insert(linear->weight());
  const bool by_names = model.inventory().by_names;
  if (!by_names) {
    for (const TensorShape& tensor : model.architecture().other_tensors())
      names.insert(tensor.name);
  }
  const DType usual = dtype_of(model.logical().model_type());
  for (const auto& [name, tensor] : model.logical().tensors()) {
    const bool is_parameter = name.ends_with(kWeightSuffix) || name.ends_with(".bias") ||
                              name.find(".experts.") != name.npos;
    if (tensor.quantized || (by_names && is_parameter && tensor.dtype == usual)) {
      names.insert(name);
    }
  }
  return names;
}

// Experts that stay as they are stay fused, the only way in which transformers then loads them.
LogicalTensor::Form unwritten_form(const StoredModel& model, const Method& method) {
  const bool unfuses =
      std::ranges::any_of(model.inventory().linears(), [&](const LinearSpec* each) {
        return !experts_of(each->module).empty() && method.changes(each->module);
      });
  return unfuses ? LogicalTensor::Form::kFused : LogicalTensor::Form::kUnfused;
}

// The source's tensors, as if none were computed.
PlannedTensors plan_carried(const StoredModel& model, const Method& method) {
  PlannedTensors tensors;
  const std::set<std::string> parameters = list_parameters(model);
  const LogicalTensor::Form unwritten = unwritten_form(model, method);
  for (const auto& [name, source] : model.logical().tensors()) {
    if (source.scales_activations || source.form == unwritten) continue;
    PlannedTensor tensor{source, parameters.contains(name) ? Origin::kChecked : Origin::kCopied};
    if (model.cast() && tensor.origin == Origin::kChecked) tensor.dtype = dtype_of(*model.cast());
    tensors.emplace_hint(tensors.end(), name, std::move(tensor));
  }
  return tensors;
}

}  // namespace

PlannedTensor plan_dense_weight(const StoredModel& model, const LinearSpec& linear) {
  const DType dtype = dtype_of(model.weight_type(linear));
  return {{linear.weight(), dtype, linear.stored_shape()},
          linear.transposed ? Origin::kRanksTransposed : Origin::kRanks};
}

PlannedTensors plan_tensors(const StoredModel& model, const Plan& plan) {
  PlannedTensors tensors = plan_carried(model, plan.method);

  const auto put = [&](const PlannedTensor& tensor) {
    tensors.insert_or_assign(tensor.name, tensor);
  };
  for (const LinearSpec* linear : model.inventory().linears()) {
    if (const std::optional<QuantizedLayout> layout = plan.layout_of(linear->module)) {
      tensors.erase(linear->weight());
      for (const TensorSpec& part : layout->tensors(*linear, plan.method.type)) {
        put({part, Origin::kRanks, linear->weight()});
      }
    } else if (plan.method.changes(linear->module)) {
      put(plan_dense_weight(model, *linear));
    }
  }
  if (plan.method.smoothing) {
    for (const BlockSpec& block : model.architecture().blocks) {
      for (const std::string& name : smoothed_vectors(block))
        put({{name, dtype_of(vector_type(model, name)), tensors.at(name).shape}, Origin::kRanks});
    }
  }
  if (!plan.method.fp8_kv_cache) return tensors;
  for (const BlockSpec& block : model.architecture().blocks) {
    for (const std::string& name : {key_scale_name(block), value_scale_name(block)}) {
      put({{name, dtype_of(plan.method.type), {1}}, Origin::kRanks});
    }
  }
  return tensors;
}

std::vector<std::vector<PlannedTensor>> split_by_block(PlannedTensors tensors,
                                                       const Inventory& model) {
  std::vector<std::vector<PlannedTensor>> sets(1);
  for (const std::string& prefix : model.blocks) {
    std::vector<PlannedTensor>& set = sets.emplace_back();
    auto entry = tensors.lower_bound(prefix);
    while (entry != tensors.end() && entry->first.starts_with(prefix)) {
      set.push_back(std::move(entry->second));
      entry = tensors.erase(entry);
    }
  }
  for (auto& entry : tensors) sets.front().push_back(std::move(entry.second));
  return sets;
}

}  // namespace shardpress
