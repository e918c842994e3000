#include "job/expert_limits.h"

#include <fmt/core.h>

#include "base/strings.h"
#include "job/quantization_limits.h"

namespace shardpress {
namespace {

// transformers fuses experts as it loads them, and decodes them by rules of its own.
bool transformers_decodes_experts(const QuantizedLayout& layout) {
  const WeightFormat& format = layout.weights;
  if (layout.native) return true;
  if (format.grid == fp8_grid()) return format.group_size == 0;
  return layout.packed && format.symmetric && !format.spans_siblings();
}

void check_fused_experts(const Job& job, const StoredModel& model, const Plan& plan, Log& log) {
  Index bytes = 0;
  std::string example;
  for (const auto& [name, tensor] : model.logical().tensors()) {
    const bool in_mixture = name.find("experts") != name.npos || name.find("_moe.") != name.npos;
    if (tensor.shape.size() != 3 || !in_mixture || tensor.form == LogicalTensor::Form::kFused)
      continue;
    bytes += tensor.stored_bytes;
    if (example.empty()) example = name;
  }
  if (bytes == 0) return;
  // For this format, transformers gives Llama 4 a layer for each expert and finds no weights for
  // it.
  const bool misread =
      model.inventory().family.starts_with("llama4") && plan.format == Format::kCompressedTensors;
  warn_or_refuse(
      job,
      fmt::format("{} of experts are fused in 3-D tensors, such as {}, and stay as they are{}",
                  format_bytes(bytes), example,
                  misread ? ", and transformers does not load them" : ""),
      "save the model with a matrix for each expert and projection", log);
}

}  // namespace

void check_experts(const Job& job, const StoredModel& model, const Plan& plan, Log& log) {
  check_fused_experts(job, model, plan, log);
  const LinearSpec* first_expert = nullptr;
  std::optional<QuantizedLayout> first_layout;
  for (const FusedSet& set : model.inventory().sets) {
    const LinearSpec& linear = set.layers.front();
    if (!first_layout) first_layout = plan.layout_of(linear.module);
    if (set.on_request || experts_of(linear.module).empty()) continue;
    if (first_expert == nullptr) first_expert = &linear;
    if (plan.layout_of(linear.module) == plan.layout_of(first_expert->module)) continue;
    warn_or_refuse(
        job,
        fmt::format("transformers decodes all experts in one way, and {} is stored unlike {}",
                    linear.module, first_expert->module),
        "treat the experts of all blocks alike", log);
    return;
  }
  if (first_expert == nullptr || !first_layout) return;

  const std::optional<QuantizedLayout> layout = plan.layout_of(first_expert->module);
  if (!layout) {
    const bool stays_fused = model.logical().tensors().at(first_expert->weight()).form ==
                                 LogicalTensor::Form::kUnfused &&
                             !plan.method.changes(first_expert->module);
    if (stays_fused || first_layout->weights.grid == fp8_grid()) return;
    warn_or_refuse(
        job, "beside this scheme, transformers silently loads random weights for dense experts",
        "quantize the experts too, or use FP8_DYNAMIC for the rest", log);
  } else if (!transformers_decodes_experts(*layout)) {
    warn_or_refuse(
        job,
        fmt::format("transformers {} experts stored as {}",
                    layout->weights.spans_siblings() ? "silently misreads" : "cannot load",
                    layout->describe()),
        "it reads W4A16, W8A16, FP8_DYNAMIC, MXFP4A16, and FP8_BLOCK with --set format=fp8", log);
  }
}

}  // namespace shardpress
