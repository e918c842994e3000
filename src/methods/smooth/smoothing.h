#pragma once

#include "methods/smooth/smoothing_factors.h"

namespace shardpress {

/// What a walk through a dense block has seen at each site.
struct BlockFeatures {
  std::map<const Site*, std::vector<FeatureStatistic>> fitted;
  /// Empty for each site if no samples are held out.
  std::map<const Site*, std::vector<FeatureStatistic>> held_out;
};

using Smoothed = std::map<const Site*, SmoothingFactors>;

/// Collective. Multiplies the columns of each site's layers by factors, and divides the norm or the
/// rows that produce their inputs by the same, so that the block computes what it did. Sites are
/// passed over where that would change an ignored layer, or cross a nonlinearity.
Smoothed smooth(Worker worker, const StoredModel& model, const Method& method,
                const BlockFeatures& features, const Block& block);

/// A block's tensors that smoothing may change, besides the layers that the method changes.
[[nodiscard]] std::vector<std::string> smoothed_tensors(const Method& method,
                                                        const BlockSpec& block);

/// A rank's part of each of the `smoothed_tensors`. Every rank has the whole of a norm, so only one
/// should ask for those.
[[nodiscard]] std::map<std::string, std::span<const float>> smoothed_values(const Method& method,
                                                                            const Block& block,
                                                                            bool with_norms);

/// The type in which an output holds one of the `smoothed_tensors`.
[[nodiscard]] FloatType vector_type(const StoredModel& model, const std::string& name);

}  // namespace shardpress
