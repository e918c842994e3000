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

/// What a step needs of calibration.
struct Needs {
  /// Each input's sum of squares and largest magnitude.
  bool statistics = false;
  bool hessian = false;
  /// The statistics of the whole dense model, before any block is compressed.
  bool survey = false;
  /// Whether held-out samples would decide anything.
  bool held_out = false;
  /// Whether it leaves weights with more bits than the model's type holds.
  bool moves_weights = false;

  Needs& operator|=(const Needs& other);
};

/// How a Hessian is prepared for a solver that visits its columns one by one.
struct HessianOptions {
  /// Added to the diagonal, as a share of its mean.
  double damping = 0.01;
  /// Visit the columns with the largest inputs first.
  bool activation_order = true;
  /// Whether damping is a share of the median, and not of the mean, which a few massive inputs can
  /// inflate.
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
  /// The passes of coordinate descent on the weights that are kept.
  Index passes = 0;

  [[nodiscard]] bool uses_activations() const { return rule != Rule::kMagnitude; }
  [[nodiscard]] Needs needs() const;
  [[nodiscard]] HessianOptions solver_options() const;
};

/// How a group's scale is chosen.
enum class Scales {
  kMinMax,
  /// The least squared error, which needs no data.
  kMse,
  /// The least squared error, each column weighted by its input's sum of squares.
  kImportance,
  /// The least error of the layer's output, given how the columns before were rounded.
  kHessian,
};

struct Quantization {
  Scheme scheme;
  /// Whether GPTQ chooses the codes, and not rounding to nearest.
  bool gptq = false;
  HessianOptions hessian_options;
  Scales scales = Scales::kMinMax;
  /// Whether the search may choose a negative scale, which makes the grid's longer end the positive
  /// one.
  bool negative_scales = false;
  /// The passes of coordinate descent on the codes.
  Index passes = 0;
  /// The group size as the job gave it; -1 for a whole row. The scheme holds the size that was
  /// settled on.
  std::optional<Index> group_size;
  bool is_override = false;

  /// Whether scales are searched by each weight's own error, before any solver runs.
  [[nodiscard]] bool weighs_scales() const {
    return scales == Scales::kMse || scales == Scales::kImportance;
  }
  /// Takes another scheme, and allows negative scales if that suits it.
  void set_scheme(const Scheme& other, bool wants_negative_scales);
  [[nodiscard]] Needs needs() const;
  [[nodiscard]] HessianOptions solver_options() const;
};

struct Smoothing {
  enum class Rule { kAwq, kSmoothQuant };
  /// What AWQ tries powers of: an input's norm over its column's, the input's norm alone, or each.
  enum class Base { kRatio, kInput, kBoth };

  Rule rule = Rule::kAwq;
  /// SmoothQuant's: how much of the inputs' range moves into the weights.
  double strength = 0.5;
  Base base = Base::kRatio;
};

/// What a run saves beside its output.
struct Keeping {
  bool masks = false;
  bool statistics = false;
  /// Whether the statistics include Hessians.
  bool hessians = false;
  /// Whether the statistics are also written as llama.cpp's importance matrix.
  bool imatrix = false;
};

/// What a layer is calibrated on.
enum class Inputs {
  /// Everything before it is compressed.
  kCompressed,
  /// Earlier blocks are compressed, and its own is not.
  kBlock,
  kDense,
};

/// What a job does to one layer. Each is null or empty if it does not do that.
struct LayerMethod {
  const Smoothing* smoothing = nullptr;
  /// The strength of error correction.
  std::optional<double> correction;
  const Pruning* pruning = nullptr;
  const Quantization* quantization = nullptr;

  [[nodiscard]] bool changes() const {
    return smoothing != nullptr || pruning != nullptr || quantization != nullptr;
  }
  /// Whether GPTQ's own sums are the error of the layer's output.
  [[nodiscard]] bool solver_knows_error() const;
  /// What all its steps need together.
  [[nodiscard]] Needs needs() const;
};

/// All that decides the values of a compressed block.
struct Method {
  std::optional<Smoothing> smoothing;
  /// If set, each layer is first fitted to the dense model's outputs, and takes at most this share
  /// of the step.
  std::optional<double> correction;
  std::optional<Pruning> pruning;
  std::vector<Pruning> pruning_overrides;
  /// For the modules that take one of `pruning_overrides`, its index.
  std::map<std::string, std::size_t> pruning_overridden;
  /// The sparsity of the modules for which `allocate_sparsity` has chosen one.
  std::map<std::string, double> allocated;
  std::optional<Quantization> quantization;
  std::vector<Quantization> overrides;
  /// For the modules that take one of the overrides, its index.
  std::map<std::string, std::size_t> overridden;
  bool fp8_kv_cache = false;
  /// How the output's format fits the cache's scales.
  ScaleRules cache_rules = ScaleRules::kCompressedTensors;
  /// Whether calibration quantizes inputs and the KV cache, wherever the output declares that.
  bool quantizes_activations = false;
  Keeping keeps;
  Inputs inputs = Inputs::kCompressed;
  /// The type of the scales, and of weights once decoded.
  FloatType type = FloatType::kF32;
  /// Fail where the method would otherwise fall back.
  bool strict = false;
  /// Modules to leave as they are.
  std::set<std::string> ignored;
  /// Those of them that are only dense by default. Smoothing rescales such a layer with the others
  /// that read its norm.
  std::set<std::string> followers;
  /// The layers for whose sake no input is smoothed.
  std::set<std::string> unsmoothed;
  /// The head and the embedding, if they are quantized. Nothing else is done to them.
  std::set<std::string> ends;
  /// Modules that the source stores in the job's own format, and whose codes pass through.
  std::set<std::string> passed;
  /// Whether the output stores float scales in `type`, so that those which pass must be rounded.
  bool rounds_passed_scales = true;

  /// The method's steps in words, for the log.
  [[nodiscard]] std::string describe() const;

  /// Null if the module is not quantized.
  [[nodiscard]] const Quantization* quantization_of(const std::string& module) const;
  /// The job's own, if it has one, and then the overrides.
  [[nodiscard]] std::vector<const Quantization*> quantizations() const;
  /// Null if the module is not pruned.
  [[nodiscard]] const Pruning* pruning_of(const std::string& module) const;
  /// The job's own pruning, if it has one, and then the overrides.
  [[nodiscard]] std::vector<const Pruning*> prunings() const;
  /// The module's pruning, with its own sparsity and a scope within its matrix.
  [[nodiscard]] std::optional<Pruning> allocated_pruning_of(const std::string& module) const;

  [[nodiscard]] LayerMethod of(const std::string& module) const;
  [[nodiscard]] bool changes(const std::string& module) const { return of(module).changes(); }
  [[nodiscard]] bool quantizes() const { return quantization || !overrides.empty(); }
  [[nodiscard]] bool prunes() const { return pruning || !pruning_overrides.empty(); }

  /// What must be observed of a module's input, for its steps and for the files that are kept.
  [[nodiscard]] Needs needs(const std::string& module) const;
  /// What any of the job's steps needs.
  [[nodiscard]] Needs needs() const;
  [[nodiscard]] bool needs_static_scales() const;
  [[nodiscard]] bool needs_calibration() const;
  /// Whether the job goes block by block, and does not stream.
  [[nodiscard]] bool walks_blocks() const { return needs_calibration() || keeps.masks; }
};

}  // namespace shardpress
