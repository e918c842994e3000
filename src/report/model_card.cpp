#include "report/model_card.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "base/strings.h"
#include "plan/engine_check.h"
#include "recipe/document.h"
#include "report/advice.h"
#include "report/quality.h"
#include "tensors/locate.h"

namespace shardpress {
namespace {

// The tags that describe the output follow this one.
constexpr const char* kOwnTag = "shardpress";

// Markdown that shows the text as it is, on one line.
std::string as_prose(std::string_view text) {
  std::string escaped;
  for (const char byte : printable(text)) {
    if (std::string_view("\\`*_[]<>&#|~$@").find(byte) != std::string_view::npos) escaped += '\\';
    escaped += byte == '\n' ? ' ' : byte;
  }
  return escaped;
}

std::string as_code(const char* language, const std::string& lines) {
  std::string fence = "```";
  while (lines.find(fence) != lines.npos) fence += '`';
  return fmt::format("{0}{1}\n{2}{0}\n", fence, language, lines);
}

std::vector<std::string> tags_of(const Job& job, const Plan& plan) {
  std::vector<std::string> tags{kOwnTag};
  if (plan.method.quantizes()) tags.emplace_back("quantized");
  if (plan.method.prunes() || job.expert_pruning) tags.emplace_back("pruned");
  const Json declared =
      parse_json(plan.config, kConfigName, "").value("quantization_config", Json());
  if (job.format->has_last_pass()) {
    tags.emplace_back(job.format->name);
  } else if (declared.contains("quant_method")) {
    tags.push_back(declared.at("quant_method"));
  }
  return tags;
}

// JSON is YAML, and quotes whatever a reader could take for something other than text.
std::string as_entry(const char* key, const Json& value) {
  return fmt::format("{}: {}\n", key, value.dump(-1, ' ', false, Json::error_handler_t::replace));
}

std::string entries_but(const SourceCard& card, const std::set<std::string>& dropped) {
  std::string text;
  for (const auto& [key, lines] : card.metadata) {
    if (!dropped.contains(key)) text += lines;
  }
  return text;
}

std::string write_metadata(const Job& job, const Plan& plan, const std::string& base_model) {
  // All but the tags say what the source came from, and what it scored.
  std::set<std::string> dropped{"tags", "base_model", "base_model_relation", "model-index",
                                "new_version"};
  if (job.format->has_last_pass()) dropped.emplace("library_name");
  std::string text = "---\n" + entries_but(plan.source_card, dropped);
  if (!base_model.empty()) text += as_entry("base_model", base_model);
  if (!base_model.empty() && plan.method.quantizes())
    text += as_entry("base_model_relation", "quantized");
  std::vector<std::string> tags = plan.source_card.tags;
  static const std::set<std::string> kOfFiles{"onnx",
                                              "transformers.js",
                                              "openvino",
                                              "coreml",
                                              "mlx",
                                              "gguf",
                                              "safetensors",
                                              "pytorch",
                                              "tf",
                                              "jax",
                                              "compressed-tensors",
                                              "fp8",
                                              "modelopt"};
  std::erase_if(tags, [](const std::string& tag) { return kOfFiles.contains(tag); });
  for (const std::string& tag : tags_of(job, plan)) {
    if (std::ranges::count(tags, tag) == 0) tags.push_back(tag);
  }
  return text + as_entry("tags", tags) + "---\n";
}

std::string write_summary(const Job& job, const StoredModel& model, const Plan& plan,
                          const std::string& base_model) {
  // A folder's name is left out, since moving the source must change no byte of the output.
  const std::string name = as_prose(base_model);
  std::string text =
      name.empty()
          ? "# A compressed model\n\nshardpress made this model with "
          : fmt::format("# {0}, compressed\n\nshardpress made this model from {0}, with ", name);
  text +=
      fmt::format("{}. Its tensors take {}, and the source's take {}.",
                  as_prose(describe_stages(job, plan.method)), format_bytes(plan.tensor_bytes()),
                  format_bytes(model.source().logical().stored_bytes()));
  if (const Index tokens = plan.calibration_tokens(); tokens > 0)
    text += fmt::format(" It was calibrated on {}.", counted(tokens, "token"));
  return text + "\n";
}

std::string write_quality(const Json& quality) {
  if (quality.is_null()) return "## Quality\n\nThe loss was not measured.\n";
  std::string text = fmt::format(
      "## Quality\n\nThis model and its source were run {}. Other kinds of text may lose more.\n\n"
      "| Measure | Value |\n|---|--:|\n",
      describe_scored(quality));
  for (const auto& [name, value] : quality_figures(quality))
    text += fmt::format("| {} | {} |\n", name, value);
  return text;
}

std::string write_serving(const Job& job, const Plan& plan) {
  std::string text =
      "## Serving\n\nNo engine was run on this model. These verdicts come from small models of the "
      "same kind, or where they say so, from an engine's source.\n\n";
  std::set<std::string> commands{
      serving_command(job, plan, "MODEL", serving_engine(job, plan.engines))};
  for (const auto& [engine, verdict] : plan.engines) {
    text += "- " + as_prose(describe(engine, verdict)) + ".\n";
    if (verdict.loading == Loading::kLoads)
      commands.insert(serving_command(job, plan, "MODEL", engine));
  }
  commands.erase("");
  if (commands.empty()) return text;
  return text + "\nHere MODEL stands for the folder that holds these files.\n\n" +
         as_code("sh", join({commands.rbegin(), commands.rend()}, "\n") + "\n");
}

std::string write_job(const Plan& plan) {
  const Json job = settings_of(plan.resolved_job);
  return "## The job\n\n<details>\n<summary>All of its settings</summary>\n\n" +
         as_code("json", pretty(job)) + "\n</details>\n";
}

}  // namespace

std::string make_model_card(const Job& job, const StoredModel& model, const Plan& plan,
                            const Json& quality) {
  const std::string base_model =
      job.base_model.empty() ? hub_name_of(model.source().checkpoint().folder()) : job.base_model;
  std::vector parts{write_metadata(job, plan, base_model),
                    write_summary(job, model, plan, base_model), write_quality(quality),
                    write_serving(job, plan), write_job(plan)};
  if (!plan.source_card.text.empty()) {
    parts.push_back("## The source's card\n\nAll that follows describes the source.\n\n" +
                    plan.source_card.text);
  }
  return join(parts, "\n");
}

std::optional<std::string> make_converted_card(const SourceCard& card) {
  const auto own_tags = std::ranges::find(card.tags, kOwnTag);
  if (own_tags == card.tags.end()) return std::nullopt;
  return "---\n" + entries_but(card, {"tags"}) +
         as_entry("tags", std::vector(card.tags.begin(), own_tags + 1)) +
         "---\n\nThese files were converted from the model that the card below describes. Its "
         "format, size, quality, engines and commands are those of that model, and not of these "
         "files.\n" +
         card.text;
}

}  // namespace shardpress
