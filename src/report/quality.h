#pragma once

// The scores of an evaluation, as `eval`, the summary, the report and the model card give them.

#include <string>
#include <vector>

#include "runtime/evaluation.h"

namespace shardpress {

[[nodiscard]] Json scores_as_json(const Scores& scores);

/// A mean loss above 709 nats gives an infinite one, which is null in JSON.
[[nodiscard]] std::string format_perplexity(double perplexity);

struct Figure {
  std::string name;
  std::string value;
};
/// The figures that say what a job cost, from `scores_as_json` of a comparison.
[[nodiscard]] std::vector<Figure> quality_figures(const Json& quality);

/// Such as "on 2044 tokens of held-out samples", from the report's entry `quality`.
[[nodiscard]] std::string describe_scored(const Json& quality);

/// Both of those, as lines of the summary.
[[nodiscard]] std::string summarize_quality(const Json& quality);

}  // namespace shardpress
