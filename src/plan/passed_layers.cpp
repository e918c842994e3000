#include "plan/passed_layers.h"

#include <fmt/format.h>

#include "base/strings.h"

namespace shardpress {
namespace {

// The source's layout, if it has the job's kind of codes and the job only quantizes the layer.
const QuantizedLayout* kindred_layout(const StoredModel& model, const Method& method,
                                      const std::string& module) {
  const QuantizedLayout* stored = model.layout_of(module);
  const LayerMethod own = method.of(module);
  if (stored == nullptr || own.quantization == nullptr) return nullptr;
  if (own.pruning != nullptr || own.smoothing != nullptr || own.correction) return nullptr;
  const WeightFormat& asked = own.quantization->scheme.weights;
  const WeightFormat& found = stored->weights;
  const bool is_alike = found.grid == asked.grid && found.symmetric == asked.symmetric &&
                        found.scales == asked.scales &&
                        (asked.scales != ScaleKind::kHalf || found.blocks == asked.blocks);
  return is_alike ? stored : nullptr;
}

// Why the scales of a layer with the job's kind of codes do not fit the job; empty if they do.
std::string why_scales_differ(const StoredModel& model, const QuantizedLayout& stored,
                              const Scheme& scheme, const LinearSpec& linear) {
  const QuantizedLayout::Names names = stored.names(linear.module);
  if (model.checkpoint().contains(names.group_indices)) return "the source's groups are reordered";
  if (model.checkpoint().contains(names.column_factors)) return "the source scales their inputs";
  const Index columns = linear.columns;
  if (stored.weights.columns_per_scale(columns) == scheme.weights.columns_per_scale(columns) &&
      stored.rows_per_scale(linear) == QuantizedLayout::of(scheme).rows_per_scale(linear)) {
    return "";
  }
  return fmt::format("the source has {}, and the job {}", stored.weights.describe(),
                     scheme.weights.describe());
}

// A layer's one scale, or its global one.
float whole_scale_of(const StoredModel& model, const LinearSpec& linear) {
  const QuantizedMatrix row =
      model.layout_of(linear.module)->load(model.checkpoint(), linear, {0, 1});
  return row.format.scales == ScaleKind::kE4M3 ? row.global_scale : row.affines.front().scale;
}

// Why a set with the job's kind of codes has to be quantized anew; empty if it need not be.
std::string why_requantized(const StoredModel& model, const Method& method, const FusedSet& set) {
  bool shares_scale = false;
  for (const LinearSpec& linear : set.layers) {
    const Scheme& scheme = method.quantization_of(linear.module)->scheme;
    shares_scale = scheme.weights.spans_siblings() && !scheme.weights.lets_siblings_differ();
    std::string reason = why_scales_differ(model, *model.layout_of(linear.module), scheme, linear);
    if (!reason.empty()) return reason;
  }
  if (!shares_scale || set.layers.size() == 1) return "";
  std::set<float> scales;
  for (const LinearSpec& linear : set.layers) scales.insert(whole_scale_of(model, linear));
  return scales.size() == 1 ? "" : "layers that engines fuse do not share their scale";
}

}  // namespace

std::set<std::string> find_passed_layers(const StoredModel& model, const Method& method, Log& log) {
  std::set<std::string> passed;
  std::set<std::string> reasons;
  for (const FusedSet& set : model.inventory().sets) {
    const auto is_kindred = [&](const LinearSpec& linear) {
      return kindred_layout(model, method, linear.module) != nullptr;
    };
    if (set.layers.empty() || !std::ranges::all_of(set.layers, is_kindred)) continue;
    const std::string& first = set.layers.front().module;
    const std::string reason = why_requantized(model, method, set);
    if (reason.empty()) {
      for (const LinearSpec& linear : set.layers) passed.insert(linear.module);
    } else if (reasons.insert(reason).second) {
      log.info(fmt::format("quantizing layers such as {} anew, since {}", first, reason));
    }
  }
  if (!passed.empty()) {
    log.info(fmt::format("the source has the job's scheme in {}, whose codes pass through",
                         counted(std::ssize(passed), "layer")));
  }
  return passed;
}

}  // namespace shardpress
