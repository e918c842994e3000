#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "quant/scheme.h"

namespace shardpress {

/// At most `kept` of every `period` consecutive weights of a row are not zero.
struct SparsityPattern {
  Index kept;
  Index period;
};

/// How a Hessian is prepared for a solver that visits its columns one by one.
struct HessianOptions {
  /// Added to the diagonal, as a share of its mean.
  double damping = 0.01;
  /// Visit the columns with the largest inputs first.
  bool activation_order = true;
  /// In place of the mean, which a few massive inputs can inflate.
  bool damps_by_median = false;
  /// Runs of this many neighbouring columns are visited together.
  Index run = 1;

  friend bool operator==(const HessianOptions&, const HessianOptions&) = default;
};

/// OWL (Yin et al., 2024): blocks with more outliers among their scores keep more weights.
struct OutlierAllocation {
  /// An outlier is this many times the mean of its block's scores.
  double multiple = 5;
  /// Half the range of the blocks' sparsities.
  double spread = 0.08;
};

struct Pruning {
  enum class Rule { kMagnitude, kWanda, kSparseGpt };
  enum class Scope { kRow, kMatrix, kModel };

  Rule rule = Rule::kWanda;
  bool squared_norms = false;
  double sparsity = 0.5;
  /// Replaces `sparsity` and `scope`.
  std::optional<SparsityPattern> pattern;
  Scope scope = Scope::kRow;
  std::optional<OutlierAllocation> outliers;
  HessianOptions hessian_options;
  /// Of coordinate descent on the weights that are kept.
  Index passes = 0;

  [[nodiscard]] bool uses_activations() const { return rule != Rule::kMagnitude; }
  /// Whether the weights that it keeps change.
  [[nodiscard]] bool needs_hessian() const { return rule == Rule::kSparseGpt || passes > 0; }
  /// Whether the layers' sparsities depend on their inputs.
  [[nodiscard]] bool needs_survey() const {
    return outliers || (scope == Scope::kModel && uses_activations());
  }
  [[nodiscard]] bool needs_input_statistics() const {
    return uses_activations() || needs_hessian() || outliers;
  }
};

/// How a group's scale is chosen.
enum class Scales {
  kMinMax,
  /// The least squared error, each column weighted by its input's sum of squares.
  kImportance,
  /// The least error of the layer's output, given how the columns before were rounded.
  kHessian,
};

struct Quantization {
  Scheme scheme;
  /// Else round to nearest.
  bool gptq = false;
  HessianOptions hessian_options;
  Scales scales = Scales::kMinMax;
  /// Whether the search may turn a grid round, so that its longer end is the positive one.
  bool negative_scales = false;
  /// Of coordinate descent on the codes.
  Index passes = 0;
  /// As the job gave it; -1 for a whole row. The scheme holds the size that was settled on.
  std::optional<Index> group_size;
  bool is_override = false;

  [[nodiscard]] bool is_refined() const { return scales != Scales::kMinMax || passes > 0; }
  [[nodiscard]] bool needs_factor() const { return gptq || scales == Scales::kHessian; }
  [[nodiscard]] bool needs_hessian() const { return needs_factor() || passes > 0; }
  [[nodiscard]] bool needs_input_statistics() const {
    return gptq || is_refined() || scheme.has_static_inputs();
  }
};

struct Smoothing {
  enum class Rule { kAwq, kSmoothQuant };

  Rule rule = Rule::kAwq;
  /// SmoothQuant's: how much of the inputs' range moves into the weights.
  double strength = 0.5;
};

/// What a run saves beside its output.
struct Keeping {
  bool masks = false;
  bool statistics = false;
  /// Among the statistics.
  bool hessians = false;
};

/// What a layer is calibrated on.
enum class Inputs {
  /// Everything before it is compressed.
  kCompressed,
  /// Earlier blocks are compressed, and its own is not.
  kBlock,
  kDense,
};

/// All that decides the values of a compressed block.
struct Method {
  std::optional<Smoothing> smoothing;
  /// If set, each layer is first fitted to the dense model's outputs, and takes at most this share
  /// of the step.
  std::optional<double> correction;
  std::optional<Pruning> pruning;
  std::vector<Pruning> pruning_overrides;
  /// For the modules that take one of those, its index.
  std::map<std::string, std::size_t> pruning_overridden;
  /// The sparsity of the modules for which `allocate_sparsity` has chosen one.
  std::map<std::string, double> allocated;
  std::optional<Quantization> quantization;
  std::vector<Quantization> overrides;
  /// For the modules that take one of the overrides, its index.
  std::map<std::string, std::size_t> overridden;
  bool fp8_kv_cache = false;
  Keeping keeps;
  Inputs inputs = Inputs::kCompressed;
  /// The type of the scales, and of weights once decoded.
  FloatType type = FloatType::kF32;
  /// Fail where the method would otherwise fall back.
  bool strict = false;
  /// Modules to leave as they are.
  std::set<std::string> ignored;

  /// For the log.
  [[nodiscard]] std::string describe() const;

  /// Null if the module is not quantized.
  [[nodiscard]] const Quantization* quantization_of(const std::string& module) const;
  /// The job's own, if it has one, and then the overrides.
  [[nodiscard]] std::vector<const Quantization*> quantizations() const;
  /// The same two for pruning.
  [[nodiscard]] const Pruning* pruning_of(const std::string& module) const;
  [[nodiscard]] std::vector<const Pruning*> prunings() const;
  /// With the module's own sparsity, and a scope within its matrix.
  [[nodiscard]] std::optional<Pruning> allocated_pruning_of(const std::string& module) const;

  [[nodiscard]] bool changes(const std::string& module) const;
  [[nodiscard]] bool corrects(const std::string& module) const;
  [[nodiscard]] bool quantizes() const { return quantization || !overrides.empty(); }
  [[nodiscard]] bool prunes() const { return pruning || !pruning_overrides.empty(); }

  /// Whether the module's weights depend on a Hessian.
  [[nodiscard]] bool solves(const std::string& module) const;
  [[nodiscard]] bool needs_hessian(const std::string& module) const {
    return keeps.hessians || solves(module);
  }
  [[nodiscard]] bool needs_input_statistics(const std::string& module) const;
  /// Whether held-out samples would decide anything.
  [[nodiscard]] bool has_checks() const;
  [[nodiscard]] bool needs_static_scales() const;
  [[nodiscard]] bool needs_calibration() const;
  /// Else it streams.
  [[nodiscard]] bool walks_blocks() const { return needs_calibration() || keeps.masks; }
};

}  // namespace shardpress
