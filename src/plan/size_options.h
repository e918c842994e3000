#pragma once

// The ways in which a job with `target_size` may store each set of layers.

#include <optional>
#include <string>
#include <vector>

#include <map>
#include "calibrate/size_survey.h"
#include "plan/plan.h"

namespace shardpress {

/// A number among the options, or nothing for a set that stays dense.
using SizeOption = std::optional<std::size_t>;

/// The bytes of the weight files of a job that has no size.
[[nodiscard]] Index measure_files(const Job& job);

/// The sets whose scheme is open, with the options that their shapes and the engines allow.
class SizeOptions {
 public:
  /// Throws `InputError` if the job's format or engine rules a mix out.
  explicit SizeOptions(const Job& asked);
  SizeOptions(const SizeOptions&) = delete;
  SizeOptions& operator=(const SizeOptions&) = delete;

  [[nodiscard]] const SizeSurvey& survey() const { return survey_; }
  /// Staying dense comes last, where it is allowed.
  [[nodiscard]] const std::vector<SizeOption>& allowed(std::size_t set) const {
    return allowed_[set];
  }
  /// Whether the engines need all mixtures' experts in one scheme.
  [[nodiscard]] bool joins_mixtures() const { return joins_mixtures_; }

  /// "W4A16 in groups of 64", or "dense".
  [[nodiscard]] std::string name_of(SizeOption option) const;
  [[nodiscard]] Index bytes_of(const SurveyedSet& set, SizeOption option) const;
  /// The bytes that count towards the target, and that no choice changes.
  [[nodiscard]] Index fixed_bytes() const { return fixed_bytes_; }
  /// The bytes that the model saves if its head and embedding stay dense, and so tied.
  [[nodiscard]] Index tying_bytes() const { return tying_bytes_; }
  [[nodiscard]] Index target_bytes() const { return target_bytes_; }
  /// The weights that a target in bits is the mean of.
  [[nodiscard]] Index counted_weights() const { return counted_weights_; }

  /// The ordinary job that gives each set its option, by `overrides`.
  [[nodiscard]] Job job_with(const std::vector<SizeOption>& mix) const;

 private:
  void list_gguf_tensors();
  [[nodiscard]] std::string set_name(const FusedSet& set, const LinearSpec& layer) const;
  void list_sets();
  void list_options();
  void find_allowed();
  void find_allowed_blocks();
  [[nodiscard]] bool has_default_table(const FusedSet& set) const;
  void count_bytes();
  void choose_bases();
  [[nodiscard]] bool fits(const SurveyedSet& set, const WeightFormat& format) const;

  Job asked_;
  /// A job that quantizes all that may be, and walks the blocks.
  Job plain_;
  StoredModel model_;
  Plan plan_;
  SizeSurvey survey_;
  std::vector<std::vector<SizeOption>> allowed_;
  /// For GGUF, the tensor that holds each weight.
  struct GgufPlace {
    Index columns_in_order;
    bool gives_values;
  };
  std::map<std::string, GgufPlace> gguf_places_;
  bool joins_mixtures_ = false;
  Index fixed_bytes_ = 0;
  Index tying_bytes_ = 0;
  Index target_bytes_ = 0;
  Index counted_weights_ = 0;
};

}  // namespace shardpress
