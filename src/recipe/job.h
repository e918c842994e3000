#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "data/samples/samples.h"
#include "formats/output_format.h"
#include "methods/method.h"
#include "tensors/module_pattern.h"
#include "transform/expert_removal.h"

namespace shardpress {

/// The command line's ways of giving a job, from the weakest to the strongest. Empty means absent.
struct JobRequest {
  /// A file, or the name of a recipe.
  std::string job;
  /// KEY=VALUE
  std::vector<std::string> settings;
  std::string calibration;
  std::string eval;
  std::string engine;
  std::string model;
  std::string output;
  /// The job is only planned, so it may lack an output and data.
  bool is_dry_run = false;
  /// See `Job::is_continued`.
  bool is_continued = false;
};

struct DataFile {
  Path path;
  /// Its part of the samples that are read. All files' add up to 1.
  double share = 1;
};

/// One of the three is set.
struct TargetSize {
  /// Of the files of weights, with their headers.
  Index bytes = 0;
  /// The mean over the layers that may be quantized, with their scales.
  double bits = 0;
  /// The bytes that the job would write without a size, in llama.cpp's mix.
  bool is_of_mix = false;

  [[nodiscard]] bool counts_files() const { return bits == 0; }
};

struct ExpertPruning {
  double fraction;
  /// Whether an expert's score is the mean over its tokens, and not their sum.
  bool by_mean;
};

/// How a job compares its output with its source.
struct QualityCheck {
  /// Without it, the check takes the held-out samples, if there are any.
  std::optional<Path> data;
  Index samples = 0;
  /// Whether the job asks for the check by name.
  bool is_asked = false;
};

/// A valid job. What depends on the model is still open; `resolve` settles it.
struct Job {
  /// What messages call the job: its file or recipe.
  std::string name;
  std::string model;
  Path output;
  bool is_dry_run = false;
  std::vector<DataFile> data;
  /// The share of the calibration tokens that the model writes, in samples of at most this length.
  double generated_share = 0;
  Index generated_length = 0;
  Index samples = 0;
  std::optional<Index> length;
  std::uint64_t seed = 0;
  /// The fraction of the samples that is held out of every fit.
  double held_out = 0;
  std::optional<Path> statistics;
  /// Whether a GPU, too, runs its GEMMs in float32.
  bool float32 = false;
  /// Absent if the job skips it.
  std::optional<QualityCheck> quality_check;

  /// The seed of the rotation, if the model is rotated.
  std::optional<std::uint64_t> rotation;
  std::optional<ExpertPruning> expert_pruning;
  /// It stays set in the job that `revise_job` gives the chosen schemes.
  std::optional<TargetSize> target_size;
  /// Kept statistics with a survey for `target_size`.
  std::optional<Path> survey_file;

  // What a run has found out so far.
  /// The samples, if they have been read, with any that the model has written.
  std::shared_ptr<const Samples> known_samples;
  /// The samples of the quality check's own data, if they have been read.
  std::shared_ptr<const std::vector<Sample>> known_scored;
  /// Empty until the experts are scored.
  KeptExperts kept_experts;

  Method method;
  /// The patterns of the method's overrides, of quantization and of pruning, in their order.
  std::vector<ModulePattern> override_matches;
  std::vector<ModulePattern> pruning_matches;
  std::vector<ModulePattern> ignore;
  std::vector<ModulePattern> include;
  /// The patterns of the layers whose inputs may be smoothed; empty for all.
  std::vector<ModulePattern> smoothing_matches;
  /// Whether the patterns match as llm-compressor's do: whole layers, under transformers' names.
  bool matches_loaded_names = false;
  /// A row of `output_formats()`.
  const OutputFormat* format = nullptr;
  FormatOptions format_options;
  std::optional<FloatType> dtype;
  Index max_shard_bytes = 0;
  Index serve_tp = 1;
  /// "auto", "any", or the name of an engine.
  std::string engine;
  /// Shell patterns of further side files.
  std::vector<std::string> copy;
  /// The source's name on the hub, for the model card; empty if the job does not give it.
  std::string base_model;
  /// What the log must say of how another tool's recipe was read. Other jobs have none.
  std::vector<std::string> remarks;
  /// Whether `name` is that of a built-in recipe.
  bool is_recipe = false;
  /// Release 0.2.0 began or finished this job, which therefore keeps that release's behaviour:
  /// - keys that it leaves out take the values of `keep_earlier_behaviour`;
  /// - its layers are those of `keep_earlier_choice`, and `ignore` names only whole layers;
  /// - too few tokens, unread data, entries that match nothing and unknown experts are not refused;
  /// - its finished output may have other shards, and more side files.
  bool is_continued = false;

  std::shared_ptr<const Json> document;

  /// Whether anything runs samples through the model, or takes statistics in their place.
  [[nodiscard]] bool needs_calibration() const {
    return method.needs_calibration() || expert_pruning || (target_size && !survey_file);
  }
  [[nodiscard]] bool writes_blocks() const { return format->storage == Storage::kBlocks; }
  /// What messages about its data name.
  [[nodiscard]] Path data_name() const { return data.size() == 1 ? data.front().path : Path(name); }
  /// The job's own file, its data and its statistics, as far as it has them.
  [[nodiscard]] std::vector<Path> input_files() const;
};

/// Throws `InputError`.
[[nodiscard]] Job read_job(const JobRequest& request);

/// The same job with another document, which must be whole and have no `target_size`.
[[nodiscard]] Job revise_job(const Job& job, Json document);

/// The job as a file, with defaults and the choices that depended on the model written out.
/// Of its paths it has only the base names.
[[nodiscard]] std::string write_resolved_job(const Job& job, const Method& method,
                                             std::optional<Index> length);

/// All that a job does, in words, for the log. `method` is its own, once that is settled.
[[nodiscard]] std::string describe_stages(const Job& job, const Method& method);

/// "fp8, fp8-static, ...".
[[nodiscard]] std::string recipe_names();

/// Reads the KEY=VALUE settings of `convert --option` as a job's `format_options`. Throws
/// `InputError` at one that the format does not take.
[[nodiscard]] FormatOptions parse_format_options(const std::vector<std::string>& settings,
                                                 const OutputFormat& format);

}  // namespace shardpress
