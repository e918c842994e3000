#include "formats/modelopt/algorithms.h"

#include <array>
#include <stdexcept>

#include "base/strings.h"

namespace shardpress {
namespace {

using Support = ModelOptAlgorithm::Support;

constexpr auto kModelOptAlgorithms = std::to_array<ModelOptAlgorithm>({
    {"FP8", "FP8", Support::kWritten},
    {"FP8_PER_CHANNEL_PER_TOKEN", "FP8_DYNAMIC", Support::kWritten},
    // The name says "weight only", but engines quantize the inputs.
    {"FP8_PB_WO", "FP8_BLOCK", Support::kWritten},
    {"MXFP8", "MXFP8", Support::kWritten},
    {"NVFP4", "NVFP4", Support::kWritten},
    {"W4A16_NVFP4", "NVFP4A16", Support::kWritten},
    {"W4A16_AWQ", "W4A16", Support::kWritten},
    {"FP8_BLOCK_SCALES", "FP8_BLOCK", Support::kRead},
    {"MXFP4", "MXFP4", Support::kRead},
    {"W4A16_MXFP4", "MXFP4A16", Support::kRead},
    {"W8A16", "W8A16", Support::kRead, true},
    {"NVFP4_AWQ", "NVFP4A16", Support::kWeightsRead},
    {"W4A8_AWQ", "W4A16", Support::kWeightsRead},
    {"W4A8_MXFP4_FP8", "MXFP4A16", Support::kWeightsRead},
    {"W4A8_NVFP4_FP8", "NVFP4A16", Support::kWeightsRead},
    {"W8A8_SQ_PER_CHANNEL", "W8A16", Support::kWeightsRead, true},
});

}  // namespace

const ModelOptAlgorithm* modelopt_algorithm_named(const std::string& name) {
  const auto* found = std::ranges::find_if(kModelOptAlgorithms, [&](const ModelOptAlgorithm& each) {
    return lower_case(std::string(each.name)) == lower_case(name);
  });
  return found == kModelOptAlgorithms.end() ? nullptr : found;
}

const ModelOptAlgorithm& modelopt_algorithm_of(const QuantizedLayout& layout) {
  for (const ModelOptAlgorithm& each : kModelOptAlgorithms) {
    Scheme scheme = scheme_named(each.scheme);
    if (scheme.weights.has_free_groups()) scheme.weights.group_size = layout.weights.group_size;
    if (scheme.weights == layout.weights && scheme.inputs == layout.inputs) return each;
  }
  throw std::logic_error("Model Optimizer has no algorithm for " + layout.describe());
}

std::vector<std::string> modelopt_schemes() {
  std::vector<std::string> names;
  for (const ModelOptAlgorithm& each : kModelOptAlgorithms) {
    if (each.support == Support::kWritten) names.emplace_back(each.scheme);
  }
  return names;
}

}  // namespace shardpress
