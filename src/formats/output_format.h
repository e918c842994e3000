#pragma once

// The table of formats, which `compress`, `convert`, the reader and the help text all walk.

#include <set>
#include <span>

#include "base/log.h"
#include "engine/engine.h"
#include "formats/bitmask/bitmask.h"
#include "formats/model_tensors.h"
#include "quant/scheme.h"
#include "tensors/checkpoint.h"
#include "tensors/exported.h"

namespace shardpress {

/// How safetensors shards store a quantized layer. In `kDense` it is dequantized.
enum class Storage { kAuto, kCompressedTensors, kNativeFp8, kModelOpt, kDense, kBlocks };

/// What a format's last pass reads in a job.
enum class LastPassInput {
  /// The job's finished shards.
  kShards,
  /// The source, which the pass quantizes by itself. The job writes no shards.
  kSourceToQuantize,
  /// The source, whose floats an engine's builder will quantize. The job writes no shards.
  kSourceAsFloats,
};

/// What a format may need to know of a job of `compress`.
struct FormatJob {
  /// The job's file or recipe and its model, as errors name them.
  std::string name;
  std::string model;
  const Checkpoint& source;
  /// Throws `InputError` for a model that is known only by its tensors' names.
  std::function<const Architecture&()> architecture;
  /// The type that the source is cast to, or else the source's own.
  FloatType type;
  /// The scheme of the layers that take no override.
  std::optional<Scheme> scheme;
  /// Whether the job asks that scheme for one scale per row.
  bool has_row_scales;
  bool has_overrides;
  /// Whether the job does nothing but round to nearest, with no group size of its own.
  bool only_rounds_rows;
  bool fp8_kv_cache;
  /// The name of each quantized module's scheme. It is still empty in `OutputFormat::check`.
  std::map<std::string, std::string_view> layers;
  Log& log;
};

struct ExportRequest {
  FormatOptions options;
  std::optional<FloatType> cast;
  /// The base name of the output.
  std::string name;
  Index max_shard_bytes = 0;
  /// Null for `convert`.
  const FormatJob* job = nullptr;
  /// The source's name, with no path.
  std::string model_name;
};

/// Reads tensors that lie in files which `Checkpoint` opens, under other names or in other shapes.
struct TensorsReader {
  bool (*recognizes)(const Checkpoint& stored) = nullptr;
  ModelTensors (*read)(const ModelTensors& stored) = nullptr;
};

/// Reads a folder in which `Checkpoint` finds no weights.
struct FolderReader {
  bool (*recognizes)(const Path& folder) = nullptr;
  /// Adds the files that the tensors come from to `files`.
  ModelTensors (*read)(const Path& folder, std::set<Path>& files) = nullptr;
};

/// A row of the table. All its functions throw `InputError` at what they cannot take.
struct OutputFormat {
  std::string_view name;
  /// How a job's shards store quantized layers.
  Storage storage = Storage::kAuto;
  /// The sparse format into which a job's finished shards are converted, if any.
  std::optional<BitmaskFormat> bitmask;
  /// Whether its loaders fuse q, k and v, or a mixture's experts, which must then be stored alike.
  bool fuses_layers = true;
  /// Whether `convert --to` takes the format.
  bool converts = true;
  /// Whether `max_shard_size` applies to an output that is a folder.
  bool has_shards = true;

  /// Refuses a job that the last pass cannot store. Null if only `convert` has that pass.
  LastPassInput (*check)(const ExportRequest& request) = nullptr;
  /// The last pass, from Hugging Face's tensors. Null if the shards are the output.
  Exported (*write)(const ModelTensors& model, const ExportRequest& request) = nullptr;
  /// Whether `write` casts by itself. Otherwise `convert` gives it tensors that are already cast.
  bool casts = false;
  /// Set if `convert` writes one file and no folder, to the ending that its loader insists on.
  std::optional<std::string_view> file_suffix;
  /// The ways back to Hugging Face's tensors, either of which may be left out.
  TensorsReader tensors;
  FolderReader folder;

  /// The keys of `format_options` that the format takes.
  std::vector<std::string> options;
  /// Whether the option `names` defaults to "later", where release 0.2.0 wrote the early names.
  bool prefers_later_names = false;
  /// The engines that may load what `write` makes, or else those that `engine: auto` answers to.
  std::vector<Engine> engines;
  /// The command that takes an output in the folder `{0}`, whose first file is `{1}`. If empty, the
  /// engines' verdicts decide.
  std::string_view serving_command;

  [[nodiscard]] bool has_last_pass() const { return write != nullptr; }
};

[[nodiscard]] std::span<const OutputFormat> output_formats();
/// Null if no format has the name.
[[nodiscard]] const OutputFormat* find_format(std::string_view name);

/// The formats that `convert` writes, as a list for people.
[[nodiscard]] std::string conversion_formats();
/// Throws an `InputError` that names `where`, unless `convert` writes a format of this name.
const OutputFormat& conversion_format(const std::string& name, const std::string& where);

/// A checkpoint in any layout that can be read, under Hugging Face's names and with its config.
/// Throws `InputError`.
[[nodiscard]] Checkpoint open_checkpoint(const ModelLocation& location,
                                         Checkpoint::Config config = Checkpoint::Config::kRequired);

}  // namespace shardpress
