#include "formats/compressed_tensors/fused_fp8.h"

#include <fmt/core.h>

#include "formats/compressed_tensors/quantization_config.h"
#include "tensors/expert_views.h"

namespace shardpress {
namespace {

constexpr const char* kScaleSuffix = "_scale_inv";

// The scales of a fused tensor, if each of its parts has whole blocks of them.
FusedTensor scales_of(const FusedTensor& codes, const ModelTensors& model) {
  const Fields config = model.fields();
  const std::vector<Index> block =
      (nests_quantization_config(config) ? config.object("text_config") : config)
          .object("quantization_config")
          .sizes("weight_block_size");
  FusedTensor scales = codes;
  scales.name += kScaleSuffix;
  const Index count = std::ssize(codes.projections);
  if (block.size() != 2 || block[0] != block[1] || block[0] == 0 || codes.interleaved ||
      (count > 1 && codes.part_rows() % block[0] != 0)) {
    throw InputError(
        model.tensors.at(codes.name).file,
        fmt::format("the experts of tensor '{}' do not have square blocks of scales to themselves",
                    codes.name),
        "decompress the model with the tool that made it, or use its dense original");
  }
  const auto blocks = [&](Index size) { return 1 + (size - 1) / block[0]; };
  scales.part_shape = {blocks(codes.part_rows()), blocks(codes.part_columns())};
  scales.shape = {codes.experts, blocks(codes.shape[1]), blocks(codes.shape[2])};
  return scales;
}

}  // namespace

bool has_fused_fp8(const Checkpoint& stored) {
  return std::ranges::any_of(stored.tensors(), [&](const auto& each) {
    const auto& [name, tensor] = each;
    return stored.has_config() && tensor.dtype == kF8E4M3 && tensor.shape.size() == 3 &&
           stored.contains(name + kScaleSuffix);
  });
}

ModelTensors split_fused_fp8(ModelTensors model) {
  ShapesByName codes;
  for (const auto& [name, tensor] : model.tensors) {
    if (tensor.dtype == kF8E4M3 && tensor.shape.size() == 3 && tensor.elements() > 0)
      codes.emplace(name, tensor.shape);
  }
  const std::vector<FusedMixture> mixtures = find_fused_mixtures(model.fields(), codes);
  check_split_count(mixtures, std::ssize(model.tensors),
                    [&](const std::string& name) { return model.tensors.at(name).file; });
  for (const FusedMixture& mixture : mixtures) {
    for (const FusedTensor& fused : mixture.stored) {
      const FusedTensor scales = scales_of(fused, model);
      for (const auto& [name, part] : split_experts(scales, model.at(scales.name, scales.shape)))
        model.add(name + kScaleSuffix, part);
      for (const auto& [name, part] : split_experts(fused, model.tensors.at(fused.name)))
        model.add(name, part);
      model.tensors.erase(scales.name);
      model.tensors.erase(fused.name);
    }
  }
  return model;
}

}  // namespace shardpress
