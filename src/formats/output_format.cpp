#include "formats/output_format.h"

#include "base/strings.h"
#include "formats/compressed_tensors/fused_fp8.h"
#include "formats/gguf/gguf.h"
#include "formats/paddle/paddle.h"
#include "formats/released/description.h"
#include "formats/released/mistral.h"
#include "formats/released/mxfp4_experts.h"
#include "formats/single_file.h"
#include "formats/trtllm/trtllm.h"

namespace shardpress {
namespace {

std::vector<std::string> conversion_names() {
  std::vector<std::string> names;
  for (const OutputFormat& format : output_formats()) {
    if (format.converts) names.emplace_back(format.name);
  }
  return names;
}

}  // namespace

std::span<const OutputFormat> output_formats() {
  constexpr const char* kUnmask = "shardpress convert {0} {0}-dense --to hf";
  constexpr const char* kFastDeploy =
      "python -m fastdeploy.entrypoints.openai.api_server --model {0}";
  static const std::vector<std::string> paddle_options{"names", "use_ep", "draft_type",
                                                       "interleaved_gate", "repack_w4a8"};
  static const std::vector<OutputFormat> all{
      {.name = "auto", .converts = false},
      {.name = "hf", .storage = Storage::kDense, .fuses_layers = false},
      {.name = "compressed-tensors", .storage = Storage::kCompressedTensors},
      {.name = "fp8", .storage = Storage::kNativeFp8, .converts = false},
      {.name = "modelopt",
       .storage = Storage::kModelOpt,
       .converts = false,
       .engines = {Engine::kVllm, Engine::kTrtllm}},
      {.name = "sparse-bitmask",
       .bitmask = BitmaskFormat::kUnstructured,
       .serving_command = kUnmask},
      {.name = "sparse-24-bitmask",
       .bitmask = BitmaskFormat::kTwoOfFour,
       .serving_command = kUnmask},
      {.name = "gguf",
       .storage = Storage::kBlocks,
       .fuses_layers = false,
       .check = check_gguf_job,
       .write = export_gguf,
       .casts = true,
       .file_suffix = ".gguf",
       .options = {"pure"},
       .engines = {Engine::kLlamaCpp},
       .serving_command = "llama-server --model {0}/{1}"},
      {.name = "trtllm",
       .has_shards = false,
       .check = check_trtllm_job,
       .write = export_trtllm,
       .folder = {is_trtllm, read_trtllm},
       .options = {"tp", "pp"},
       .engines = {Engine::kTrtllm},
       .serving_command = "trtllm-build --checkpoint_dir {0}"},
      {.name = "paddle",
       .check = check_paddle_job,
       .write = export_paddle,
       .casts = true,
       .tensors = {is_paddle_layout, read_paddle},
       .folder = {has_paddle_ranks, read_paddle_ranks},
       .options = paddle_options,
       .prefers_later_names = true,
       .serving_command = kFastDeploy},
      {.name = "pdparams",
       .has_shards = false,
       .check = check_paddle_job,
       .write = export_pdparams,
       .casts = true,
       .options = paddle_options,
       .prefers_later_names = true,
       .serving_command = kFastDeploy},
      {.name = "mindspore",
       .has_shards = false,
       .write = export_mindspore,
       .casts = true,
       .file_suffix = ".ckpt",
       .options = {"names", "qkv_concat", "mlp_concat", "use_rearrange_rope", "crc"}},
      {.name = "torch", .has_shards = false, .write = export_torch, .file_suffix = ""},
  };
  return all;
}

const OutputFormat* find_format(std::string_view name) {
  const auto found = std::ranges::find(output_formats(), name, &OutputFormat::name);
  return found == output_formats().end() ? nullptr : &*found;
}

std::string conversion_formats() { return join(conversion_names(), ", "); }

const OutputFormat& conversion_format(const std::string& name, const std::string& where) {
  const OutputFormat* format = find_format(name);
  if (format != nullptr && format->converts) return *format;
  throw InputError(where, "'" + name + "' is not a format that can be written",
                   suggest(name, conversion_names()) + "use one of " + conversion_formats());
}

Checkpoint open_checkpoint(const ModelLocation& location, Checkpoint::Config config) {
  if (const std::optional<Path> weights = find_mistral_weights(location)) {
    Checkpoint stored({location.folder, weights}, Checkpoint::Config::kOptionalForFile);
    const std::set<Path> files = stored.files();
    return adopt(read_mistral(tensors_of(std::move(stored))), files);
  }
  if (!location.file && !Checkpoint::find_weights(location.folder)) {
    for (const OutputFormat& format : output_formats()) {
      const FolderReader& reader = format.folder;
      if (reader.recognizes == nullptr || !reader.recognizes(location.folder)) continue;
      std::set<Path> files;
      const ModelTensors model = reader.read(location.folder, files);
      return adopt(model, files);
    }
  }
  if (const std::optional<Path> file = find_gguf(location)) {
    std::set<Path> files;
    ModelTensors model = read_gguf(*file, files);
    // Files that merely lie beside a GGUF file may be another model's.
    const auto has = [&](const char* name) {
      return std::filesystem::exists(location.folder / name);
    };
    if (!location.file && has(kConfigName) &&
        (has("tokenizer.json") || has("tokenizer_config.json")))
      model.folder = location.folder;
    return adopt(model, files);
  }
  Checkpoint stored(location, config);
  for (const OutputFormat& format : output_formats()) {
    const TensorsReader& reader = format.tensors;
    if (reader.recognizes == nullptr || !reader.recognizes(stored)) continue;
    const std::set<Path> files = stored.files();
    return adopt(reader.read(tensors_of(std::move(stored))), files);
  }
  adopt_older_description(stored);
  const auto split = has_fused_fp8(stored)       ? split_fused_fp8
                     : has_mxfp4_experts(stored) ? split_mxfp4_experts
                                                 : nullptr;
  if (split == nullptr) return stored;
  const std::set<Path> files = stored.files();
  return adopt(split(tensors_of(std::move(stored))), files);
}

}  // namespace shardpress
