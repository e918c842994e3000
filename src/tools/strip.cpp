#include "tools/strip.h"

#include <array>

#include "formats/trtllm/trtllm.h"
#include "tools/publish.h"

namespace shardpress {
namespace {

using OrderedJson = nlohmann::ordered_json;

constexpr const char* kRemedy = "give the folder of a TensorRT-LLM checkpoint";

// The list of trtllm-prune. The output projection is really `attention.dense`, and so survives.
constexpr std::array<std::string_view, 5> kStripped{"attention.qkv.weight", "attention.proj.weight",
                                                    "mlp.fc.weight", "mlp.proj.weight",
                                                    "mlp.gate.weight"};

bool is_familiar(const std::string& architecture) {
  constexpr std::string_view kCausal =
      " GPT OPT Bloom Falcon Phi GPTNeoX GPTJ MPT ChatGLM Llama Mistral Mixtral InternLM Medusa "
      "Baichuan Skywork Gemma QWen "
      "Dbrx GPTBigCode Starcoder2 Fuyu RW Phi3 Phi3V Phi3Small Mamba Exaone Arctic Grok1Model "
      "InternLM2 ReDrafter BaiChuan "
      "Gemma2 Qwen2 Qwen2Moe RecurrentGemma CogVLM Deepseek DeciLM ";
  constexpr std::string_view kOthers =
      " MambaLMHeadModel GPT2LMHeadModel GPT2LMHeadCustomModel Kosmos2ForConditionalGeneration "
      "JAISLMHeadModel GLMModel "
      "ChatGLMModel QWenLMHeadModel WhisperEncoder EncoderModel DecoderModel DiT ";
  constexpr std::string_view kEnding = "ForCausalLM";
  const bool is_causal = architecture.ends_with(kEnding);
  const std::string stem =
      architecture.substr(0, architecture.size() - (is_causal ? kEnding.size() : 0));
  return (is_causal ? kCausal : kOthers).find(" " + stem + " ") != std::string_view::npos;
}

// As Python's json.dump spells it.
std::string on_one_line(const OrderedJson& value) {
  if (!value.is_structured()) return value.dump(-1, ' ', true);
  std::string text;
  for (const auto& member : value.items()) {
    if (!text.empty()) text += ", ";
    if (value.is_object()) text += on_one_line(member.key()) + ": ";
    text += on_one_line(member.value());
  }
  return value.is_object() ? "{" + text + "}" : "[" + text + "]";
}

Path default_output(const Path& checkpoint) {
  Path folder = checkpoint.lexically_normal();
  if (!folder.has_filename()) folder = folder.parent_path();
  if (folder.filename() == "." || folder.filename() == "..")
    folder = std::filesystem::canonical(folder);
  return folder += ".pruned";
}

Exported plan_strip(const StripRequest& request, StripSummary& summary, Publication& publication,
                    Log& log) {
  const Path path = Path(request.checkpoint) / kConfigName;
  const Json json = read_json_object(path, kRemedy, limits::kSettings);
  const Fields config(json, path);
  if (!config.has("architecture")) throw config.error("architecture", "is missing", kRemedy);
  if (!is_familiar(config.text("architecture"))) {
    log.warn("'" + config.text("architecture") +
             "' is not a familiar architecture; check that your TensorRT-LLM knows it");
  }
  OrderedJson ordered = OrderedJson::parse(read_json_text(path, kRemedy), nullptr, true, true);
  ordered["is_pruned"] = true;
  Exported exported{.config = on_one_line(ordered)};
  const std::vector<Path> ranks = trtllm_rank_files(request.checkpoint, config);
  const Checkpoint source =
      Checkpoint::in_memory(json, request.checkpoint, {ranks.begin(), ranks.end()});
  publication.watch.add(source);
  publication.spared = files_of_source(source, {});
  for (const Path& rank : ranks) {
    ExportedFile& file = exported.files.emplace_back(ExportedFile{rank.filename()});
    for (const auto& [name, tensor] : tensors_of(Checkpoint::of_files({rank})).tensors) {
      const auto is_in_name = [&whole = name](std::string_view part) {
        return whole.find(part) != whole.npos;
      };
      const bool is_stripped = request.everything || std::ranges::any_of(kStripped, is_in_name);
      file.tensors.emplace_back(name, is_stripped ? reshaped(tensor, {0}) : tensor);
      summary.emptied += is_stripped ? 1 : 0;
      summary.source_bytes += tensor.bytes();
    }
    file.sort_for_safetensors();
  }
  summary.output_bytes = exported.tensor_bytes();
  return exported;
}

}  // namespace

StripSummary strip(const HostContext& context, const StripRequest& request) {
  StripSummary summary{request.output};
  Publication publication{
      .overwrite = request.overwrite, .input = request.checkpoint, .source = request.checkpoint};
  const Exported exported = context.cluster.agreed([&] {
    Exported planned = plan_strip(request, summary, publication, context.log);
    if (summary.output.empty()) summary.output = default_output(request.checkpoint);
    if (context.cluster.is_root())
      OutputFolder::check(summary.output, request.checkpoint, request.overwrite);
    return planned;
  });
  check_same_view(context.cluster, request.checkpoint,
                  exported.config + std::to_string(summary.output_bytes));
  publication.output = summary.output;
  publish_folder(context, publication, exported,
                 {{"format", "trtllm"},
                  {"prune_all", request.everything},
                  {"source_bytes", summary.source_bytes}});
  return summary;
}

}  // namespace shardpress
