#include "formats/compressed_tensors/fused_fp8.h"

#include <fmt/format.h>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "tensors/expert_views.h"

namespace shardpress {
namespace {

constexpr const char* kScaleSuffix = "_scale_inv";

// The scales of a fused tensor, if each of its parts has whole blocks of them.
FusedTensor scales_of(const FusedTensor& codes, const ModelTensors& model) {
  const std::vector<Index> block = quantization_fields(model.fields()).sizes("weight_block_size");
  FusedTensor scales = codes;
  scales.name += kScaleSuffix;
  const Index count = std::ssize(codes.projections);
  if (block.size() != 2 || block[0] != block[1] || block[0] == 0 || codes.interleaved ||
      (count > 1 && codes.part_rows() % block[0] != 0)) {
    throw InputError(
        model.tensors.at(codes.name).file,
        fmt::format("the experts of tensor '{}' do not have square blocks of scales to themselves",
                    codes.name),
        kDecompressElsewhere);
  }
  const auto blocks = [&](Index size) { return 1 + (size - 1) / block[0]; };
  scales.part_shape = {blocks(codes.part_rows()), blocks(codes.part_columns())};
  scales.shape = {codes.experts, blocks(codes.shape[1]), blocks(codes.shape[2])};
  return scales;
}

// Gives every projection of an expert the one value that the expert has in the tensor `name`.
void share_by_expert(const FusedTensor& codes, const std::string& name,
                     const std::vector<Index>& shape, const char* leaf, ModelTensors& model) {
  const LazyTensor values = reshaped(model.at(name, shape), {codes.experts});
  Index next = 0;
  for (const std::string& part : codes.parts()) {
    const Index expert = next++ / std::ssize(codes.projections);
    model.add(part.substr(0, part.rfind('.') + 1) + leaf, rows_of(values, {expert, expert + 1}));
  }
  model.tensors.erase(name);
}

void split_scales(const FusedTensor& codes, ModelTensors& model) {
  if (const std::string name = codes.name + "_activation_scale"; model.tensors.contains(name))
    share_by_expert(codes, name, {codes.experts}, "activation_scale", model);
  if (!quantization_fields(model.fields()).has("weight_block_size")) {
    share_by_expert(codes, codes.name + kScaleSuffix, {codes.experts, 1, 1}, "weight_scale_inv",
                    model);
    return;
  }
  const FusedTensor scales = scales_of(codes, model);
  for (const auto& [name, part] : split_experts(scales, model.at(scales.name, scales.shape)))
    model.add(name + kScaleSuffix, part);
  model.tensors.erase(scales.name);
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
      split_scales(fused, model);
      for (const auto& [name, part] : split_experts(fused, model.tensors.at(fused.name)))
        model.add(name, part);
      model.tensors.erase(fused.name);
    }
  }
  return model;
}

}  // namespace shardpress
