#include "plan/modelopt_check.h"

#include <fmt/format.h>

#include "models/tensor_names.h"

namespace shardpress {
namespace {

bool keeps_experts_fused(const std::string& family) {
  return family == "gpt_oss" || family.starts_with("llama4");
}

void check_modelopt_layer(const Job& job, const LinearSpec& linear, const WeightFormat& format) {
  if (format.grid.floating) return;
  if (format.granularity != Granularity::kGroup) {
    throw InputError(job.name, "the format modelopt has W4A16 only in groups",
                     "remove 'group_size', or set it to 64 or 128");
  }
  if (linear.rows % 2 == 0) return;
  throw InputError(job.name,
                   fmt::format("the format modelopt packs W4A16 in pairs of rows, and {} has {}",
                               linear.module, linear.rows),
                   "add the module to 'ignore', or give it FP8_DYNAMIC in 'overrides'");
}

}  // namespace

void check_modelopt_job(const Job& job, const Inventory& model, const Method& method) {
  if (!method.quantizes()) {
    throw InputError(job.name, "the format modelopt has no KV-cache scales beside dense weights",
                     "add 'quantize', or use the format compressed-tensors");
  }
  for (const FusedSet& set : model.sets) {
    for (const LinearSpec& linear : set.layers) {
      const Quantization* own = method.quantization_of(linear.module);
      if (own == nullptr) continue;
      if (set.role == Role::kEmbedding) {
        throw InputError(job.name, "the format modelopt has no quantized " + linear.module,
                         "leave that layer dense");
      }
      if (keeps_experts_fused(model.family) && !experts_of(linear.module).empty()) {
        throw InputError(job.model,
                         fmt::format("the format modelopt has the experts of '{}' models in 3-D "
                                     "tensors, which cannot be written",
                                     model.family),
                         "add re:.*experts to 'ignore', or use the format compressed-tensors");
      }
      check_modelopt_layer(job, linear, own->scheme.weights);
    }
  }
}

}  // namespace shardpress
