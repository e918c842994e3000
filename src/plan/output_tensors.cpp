#include "plan/output_tensors.h"

#include "methods/smooth/smoothing.h"
#include "models/family.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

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
  for (const FusedMixture& mixture : model.logical().mixtures()) {
    for (const FusedTensor& fused : mixture.stored) names.insert(fused.name);
  }
  for (const auto& [name, tensor] : model.logical().tensors()) {
    const bool is_parameter = name.ends_with(kWeightSuffix) || name.ends_with(".bias") ||
                              name.find(".experts.") != name.npos;
    if (tensor.quantized || (by_names && is_parameter && tensor.dtype == usual)) {
      names.insert(name);
    }
  }
  return names;
}

struct Treatment {
  bool is_changed = false;
  bool is_quantized = false;
};

// What the job does to each mixture, by the module of its experts.
std::map<std::string, Treatment> treatments_of(const StoredModel& model, const Plan& plan) {
  std::map<std::string, Treatment> treatments;
  for (const LinearSpec* linear : model.inventory().linears()) {
    const std::string module = experts_of(linear->module);
    if (module.empty()) continue;
    Treatment& treatment = treatments[module];
    treatment.is_changed |= plan.method.changes(linear->module);
    treatment.is_quantized |= plan.layout_of(linear->module).has_value();
  }
  return treatments;
}

// Replaces the parts of a fused tensor by the whole.
void fuse(const StoredModel& model, const FusedTensor& fused, bool is_stored, bool is_walked,
          PlannedTensors& tensors) {
  std::vector<PlannedTensor> parts;
  for (const std::string& part : fused.parts()) parts.push_back(tensors.extract(part).mapped());
  if (is_stored && std::ranges::none_of(parts, &PlannedTensor::is_computed)) return;
  const DType dtype =
      model.cast() ? dtype_of(*model.cast()) : model.logical().find(fused.name)->dtype;
  for (PlannedTensor& part : parts) part.dtype = dtype;
  PlannedTensor whole{{fused.name, dtype, fused.shape}, Origin::kRanks};
  if (is_walked) whole.parts = std::move(parts);
  if (is_walked && (fused.transposed || fused.interleaved)) whole.rearranged = &fused;
  tensors.insert_or_assign(fused.name, std::move(whole));
}

// Leaves each mixture in one of its two forms.
void choose_forms(const StoredModel& model, const Plan& plan, PlannedTensors& tensors) {
  const std::set<std::string> split = split_mixtures(model, plan);
  for (const FusedMixture& mixture : model.logical().mixtures()) {
    const bool is_fused = !split.contains(mixture.module);
    for (const auto& [stored, renamed] : mixture.renames)
      tensors.erase(is_fused ? renamed : stored);
    if (is_fused) {
      for (const FusedTensor& fused : mixture.loadable)
        fuse(model, fused, mixture.loadable == mixture.stored, plan.method.walks_blocks(), tensors);
    } else {
      for (const FusedTensor& fused : mixture.stored) tensors.erase(fused.name);
    }
  }
}

// The source's tensors, as if none were computed. Fused experts are there in both forms.
PlannedTensors plan_carried(const StoredModel& model) {
  PlannedTensors tensors;
  const std::set<std::string> parameters = list_parameters(model);
  for (const auto& [name, source] : model.logical().tensors()) {
    if (source.scales_activations) continue;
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

std::set<std::string> split_mixtures(const StoredModel& model, const Plan& plan) {
  const std::map<std::string, Treatment> treatments = treatments_of(model, plan);
  const bool changes_any =
      std::ranges::any_of(treatments, [](const auto& each) { return each.second.is_changed; });
  const ExpertStorage storage = storage_of(model.checkpoint().config());
  const bool is_always_split =
      plan.storage == Storage::kCompressedTensors && storage.is_split_for_compressed_tensors;
  std::set<std::string_view> fusable;
  for (const FusedMixture& mixture : model.logical().mixtures()) {
    if (!mixture.loadable.empty()) fusable.insert(mixture.module);
  }

  std::set<std::string> split;
  for (const auto& [module, treatment] : treatments) {
    // Every loader reads split experts in a dense output of a family that is released so.
    const bool is_as_released =
        (model.was_always_described() || plan.method.walks_blocks()) &&
        storage.fused == ExpertStorage::Fused::kNo &&
        (plan.storage == Storage::kDense ? changes_any
                                         : treatment.is_changed && plan.method.walks_blocks());
    if (treatment.is_quantized || is_always_split || is_as_released || !fusable.contains(module))
      split.insert(module);
  }
  return split;
}

PlannedTensors plan_tensors(const StoredModel& model, const Plan& plan) {
  PlannedTensors tensors = plan_carried(model);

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
  choose_forms(model, plan, tensors);
  if (plan.method.smoothing) {
    for (const BlockSpec& block : model.architecture().blocks) {
      for (const std::string& name : smoothed_tensors(plan.method, block))
        put({{name, dtype_of(vector_type(model, name)), tensors.at(name).shape}, Origin::kRanks});
    }
  }
  if (!plan.method.fp8_kv_cache) return tensors;
  for (const BlockSpec& block : model.architecture().blocks) {
    if (block.attention() == nullptr) continue;
    for (const TensorSpec& scale : cache_scales(block, plan.dialect(), plan.method.type))
      put({scale, Origin::kRanks});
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
