#pragma once

#include <set>

#include "engine/loader_table.h"
#include "formats/compressed_tensors/loader_names.h"
#include "formats/compressed_tensors/output_config.h"
#include "plan/output_tensors.h"

namespace shardpress {

/// What an output's config must say of its tensors, so that each loader takes it as it is meant.
class Declaration {
 public:
  Declaration(const Job& job, const StoredModel& model, const ModelFacts& facts, const Plan& plan,
              const PlannedTensors& tensors);

  /// What `quantization_config` must say; nothing for a dense output.
  [[nodiscard]] const std::optional<QuantizationSummary>& summary() const { return summary_; }
  [[nodiscard]] const ModelFacts& facts() const { return facts_; }
  /// Whether transformers merges the model's experts into 3-D tensors.
  [[nodiscard]] bool merges_experts() const;

  /// Reads `config` back as each loader would, and says what each would get wrong. Throws
  /// `InputError` if it is wrong even under the names on disk.
  [[nodiscard]] EngineVerdicts read_back(const Job& job, const std::string& config) const;

 private:
  [[nodiscard]] bool converts_dense_weight(const PlannedTensors& tensors) const;
  /// The quantized layers and mixtures, as they are named on disk and in vLLM.
  [[nodiscard]] LoaderNames::Modules quantized_names() const;
  void name_for_modelopt(const StoredModel& model, LoaderNames::Modules dense,
                         QuantizationSummary& summary) const;
  [[nodiscard]] QuantizationSummary summarize(const Job& job, const StoredModel& model,
                                              const Plan& plan,
                                              const PlannedTensors& tensors) const;

  const ModelFacts& facts_;
  /// The sweep has run these, so they need no reasoning from names.
  std::set<std::string> ends_;
  /// How each representative matrix is stored; as a plain weight if it has no layout.
  std::vector<std::pair<std::string, std::optional<QuantizedLayout>>> layers_;
  LoaderNames names_;
  std::optional<QuantizationSummary> summary_;
};

}  // namespace shardpress
