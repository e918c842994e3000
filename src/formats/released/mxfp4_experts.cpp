#include "formats/released/mxfp4_experts.h"

#include <fmt/format.h>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "tensors/expert_views.h"

namespace shardpress {
namespace {

constexpr std::string_view kBlocksSuffix = "_proj_blocks";
constexpr Index kMxBlockCodes = 32;
constexpr Index kMxBlockBytes = 16;

std::string without_blocks(const std::string& name) { return name.substr(0, name.rfind('_')); }

// The shape that the blocks decode to: [experts, inputs, outputs].
std::vector<Index> decoded_shape(const ModelTensors& model, const std::string& name) {
  const LazyTensor& blocks = model.tensors.at(name);
  const std::vector<Index>& shape = blocks.shape;
  if (blocks.dtype != kU8 || shape.size() != 4 || shape[3] != kMxBlockBytes ||
      blocks.elements() == 0) {
    throw InputError(
        blocks.file,
        fmt::format("tensor '{}' is {} {}, and MXFP4 is U8 [experts, outputs, blocks, 16]", name,
                    blocks.dtype.name, format_shape(shape)),
        kDecompressElsewhere);
  }
  return {shape[0], shape[2] * kMxBlockCodes, shape[1]};
}

// Splits codes or scales, which have `columns` bytes for each output and are not transposed.
void split_by_output(FusedTensor fused, const std::string& name, Index columns, const char* suffix,
                     ModelTensors& model) {
  fused.transposed = false;
  fused.part_shape.back() = columns;
  for (const auto& [weight, part] : split_experts(fused, model.tensors.at(name)))
    model.add(weight + suffix, part);
  model.tensors.erase(name);
}

void split_mxfp4(const FusedTensor& fused, ModelTensors& model) {
  if (model.tensors.contains(fused.name)) {
    for (const auto& [name, part] :
         split_experts(fused, model.tensors.extract(fused.name).mapped()))
      model.add(name, part);
    return;
  }
  const std::string scales = fused.name + "_scales";
  const Index blocks = fused.part_columns() / kMxBlockCodes;
  static_cast<void>(model.at(scales, {fused.experts, fused.shape[2], blocks}));
  split_by_output(fused, scales, blocks, "_scale", model);
  split_by_output(fused, fused.name + "_blocks", blocks * kMxBlockBytes, "_packed", model);
}

}  // namespace

bool has_mxfp4_experts(const Checkpoint& stored) {
  const auto holds_blocks = [](const auto& each) { return each.first.ends_with(kBlocksSuffix); };
  return std::ranges::any_of(stored.tensors(), holds_blocks) &&
         quantization_fields(stored.config()).text("quant_method", "") == "mxfp4";
}

ModelTensors split_mxfp4_experts(ModelTensors model) {
  ShapesByName decoded;
  for (const auto& [name, tensor] : model.tensors) {
    if (!name.ends_with(kBlocksSuffix)) continue;
    const std::string weights = without_blocks(name);
    if (model.tensors.contains(weights)) {
      throw InputError(tensor.file, fmt::format("holds '{}' both dense and as '{}'", weights, name),
                       "remove the one that is stale, or copy the model again");
    }
    decoded.emplace(weights, decoded_shape(model, name));
    if (const auto bias = model.tensors.find(weights + "_bias"); bias != model.tensors.end())
      decoded.emplace(bias->first, model.at(bias->first, {tensor.shape[0], tensor.shape[1]}).shape);
  }
  const std::vector<FusedMixture> mixtures = find_fused_mixtures(model.fields(), decoded);
  check_split_count(mixtures, std::ssize(model.tensors),
                    [&](const std::string& /*name*/) { return model.folder; });
  for (const FusedMixture& mixture : mixtures) {
    // What is left of another type's experts is refused as unexplained.
    const auto is_as_gpt_oss = [](const FusedTensor& each) {
      return each.transposed || each.holds_biases();
    };
    if (!std::ranges::all_of(mixture.stored, is_as_gpt_oss)) continue;
    for (const FusedTensor& fused : mixture.stored) split_mxfp4(fused, model);
  }
  return model;
}

}  // namespace shardpress
