#include "formats/compressed_tensors/native_variants.h"

namespace shardpress {
namespace {

// Where no blocks are declared, vLLM assumes one scale and transformers blocks of 128.
WeightFormat undeclared_format(const SourceTensor& codes, const SourceTensor& scales) {
  const Index count = elements_of(scales.shape);
  if (count == 1) return {fp8_grid(), Granularity::kTensor};
  if (!codes.shape.empty() && count == codes.shape[0] && count == scales.shape[0])
    return {fp8_grid(), Granularity::kChannel};
  return scheme_named("FP8_BLOCK").weights;
}

}  // namespace

std::optional<QuantizedLayout> native_variant(QuantizedLayout declared, const Checkpoint& source,
                                              const std::string& module) {
  const auto has = [&](const char* leaf) { return source.contains(module + '.' + leaf); };
  const bool has_usual_name = has("weight_scale_inv") || has("weight_scale");
  if (!has_usual_name && !(has("scale") && has("weight"))) return std::nullopt;
  const SourceTensor& codes = source.tensor(module + ".weight");
  // Norms and routers may have a `scale` of their own.
  if (!has_usual_name && codes.dtype != kF8E4M3 && codes.dtype != kI8) return std::nullopt;

  if (!has("weight_scale_inv")) declared.native_scale = has_usual_name ? "weight_scale" : "scale";
  if (has("activation_scale")) declared.native_input_scale = "activation_scale";
  if (codes.dtype == kI8) {
    declared.weights = scheme_named("MXFP4").weights;
    declared.packed = true;
  } else if (declared.weights.granularity != Granularity::kBlock) {
    declared.weights = undeclared_format(codes, source.tensor(declared.names(module).scales));
  }
  return declared;
}

}  // namespace shardpress
