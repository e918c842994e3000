#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "base/json.h"
#include "formats/bitmask/bitmask.h"
#include "methods/method.h"
#include "tensors/exported.h"
#include "tensors/module_pattern.h"

namespace shardpress {

/// The command line's ways of giving a job, from the weakest to the strongest. Empty means absent.
struct JobRequest {
  /// A file, or the name of a recipe.
  std::string job;
  /// KEY=VALUE
  std::vector<std::string> settings;
  std::string calibration;
  std::string engine;
  std::string model;
  std::string output;
  /// It is only planned, so it may lack an output and data.
  bool is_dry_run = false;
  /// See `Job::is_continued`.
  bool is_continued = false;
};

enum class Format { kAuto, kCompressedTensors, kNativeFp8, kDense };

/// A valid job. What depends on the model is still open; `resolve` settles it.
struct Job {
  /// What messages call it: its file or recipe.
  std::string name;
  std::string model;
  Path output;
  bool is_dry_run = false;
  std::optional<Path> data;
  Index samples = 0;
  std::optional<Index> length;
  std::uint64_t seed = 0;
  /// The fraction of the samples.
  double held_out = 0;
  std::optional<Path> statistics;
  /// Whether a GPU, too, multiplies in float32.
  bool float32 = false;

  Method method;
  /// One for each of the method's overrides, of quantization and of pruning.
  std::vector<ModulePattern> override_matches;
  std::vector<ModulePattern> pruning_matches;
  std::vector<ModulePattern> ignore;
  std::vector<ModulePattern> include;
  Format format = Format::kAuto;
  /// Applied last, to what `format` gives.
  std::optional<BitmaskFormat> bitmask;
  /// "trtllm", "paddle" or "pdparams"; else empty.
  std::string layout;
  FormatOptions format_options;
  std::optional<FloatType> dtype;
  Index max_shard_bytes = 0;
  Index serve_tp = 1;
  /// "auto", "any", or the name of an engine.
  std::string engine;
  /// Shell patterns of further side files.
  std::vector<std::string> copy;
  /// Whether `name` is that of a built-in recipe.
  bool is_recipe = false;
  /// Release 0.2.0 began or finished this job, so what it leaves out means what it meant then.
  bool is_continued = false;

  std::shared_ptr<const Json> document;

  /// Its own file, its data and its statistics, as far as it has them.
  [[nodiscard]] std::vector<Path> input_files() const;
};

/// Throws `InputError`.
[[nodiscard]] Job read_job(const JobRequest& request);

/// The job as a file, with defaults and the choices that depended on the model written out.
/// Of its paths it has only the base names.
[[nodiscard]] std::string write_resolved_job(const Job& job, const Method& method,
                                             std::optional<Index> length);

/// "fp8, fp8-static, ...".
[[nodiscard]] std::string recipe_names();

}  // namespace shardpress
