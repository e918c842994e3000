#pragma once

// Measures what each set of layers costs in KL, under each way of quantizing it.
//
// The model is quantized once, in one base option. Beside the calibration samples go a few windows
// of text, as they are and once more for each probe. A probe differs from that baseline only in one
// set, whose error it reverses and magnifies. The KL between the two is the price of that set's
// error, in a model whose other layers are quantized too. KL is about proportional to a set's
// squared error, so trials on a few of its rows then give the price of every other option.

#include <span>
#include <string>
#include <vector>

#include "methods/method.h"
#include "runtime/budget.h"

namespace shardpress {

/// Layers that share a scheme, such as a fused set, a block's experts, the head or the embedding.
struct SurveyedSet {
  std::string name;
  std::vector<const LinearSpec*> layers;
  Role role = Role::kBody;
  /// The option in which the survey holds it; nothing if it has none, and stays dense.
  std::optional<std::size_t> base;

  [[nodiscard]] bool is_mixture() const { return !experts_of(layers.front()->module).empty(); }
  [[nodiscard]] Index weights() const;
};

struct SizeSurvey {
  /// It has a block for its head, if that is among the sets.
  const StoredModel* model;
  /// Gives each set its base option, and observes every site.
  Method method;
  std::vector<Quantization> options;
  std::vector<SurveyedSet> sets;
};

/// The part of a job's samples that a survey takes. Without rows, only the batches' sizes are set.
struct SurveySamples {
  /// `rows` may be empty, and then there are `count` samples of `length` tokens.
  SurveySamples(const SizeSurvey& survey, std::span<const Sample> rows, Index count, Index length,
                Index batch_tokens);

  CalibrationBatches calibration;
  CalibrationBatches probe;
};

/// For each set that has a base, the KL that each option adds.
using SetCosts = std::vector<std::vector<double>>;

/// Collective.
[[nodiscard]] SetCosts run_size_survey(Worker worker, const SizeSurvey& survey,
                                       const SurveySamples& samples, MemoryPools& pools, Log& log);

[[nodiscard]] PassCost size_survey_cost(const RankPosition& position, const SizeSurvey& survey,
                                        const SurveySamples& samples, WaveShape wave);

}  // namespace shardpress
