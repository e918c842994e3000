#include "formats/released/description.h"

#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr const char* kDescriptionKey = "quantization_config";
constexpr const char* kOlderDescriptionKey = "compression_config";

// Other models use the key for settings of their own.
bool has_older_key(const Json& config) {
  const auto found = config.find(kOlderDescriptionKey);
  return found != config.end() && found->contains("quant_method");
}

bool has_tensor_with_leaf(const Checkpoint& stored, std::string_view leaf) {
  return std::ranges::any_of(stored.tensors(),
                             [&](const auto& each) { return last_part(each.first) == leaf; });
}

// Null if there is no such file. It is checked here, so that errors name it.
Json read_side_description(const Path& folder) {
  for (const char* name : {"quantize_config.json", "quant_config.json"}) {
    const Path file = folder / name;
    if (!std::filesystem::exists(file)) continue;
    Json description = read_json_object(file, kCopyModelAgain, limits::kSettings);
    const Fields fields(description, file);
    const std::string method = fields.text(
        "quant_method", fields.has("w_bit") || fields.has("zero_point") ? "awq" : "gptq");
    description["quant_method"] = method;
    static_cast<void>(QuantizationConfig(fields, file));
    return description;
  }
  return nullptr;
}

Json read_modelopt_file(const Path& file) {
  Json description = read_json_object(file, kCopyModelAgain, limits::kSettings);
  description["quant_method"] = "modelopt";
  static_cast<void>(QuantizationConfig(Fields(description, file), file));
  return description;
}

}  // namespace

void adopt_older_description(Checkpoint& stored) {
  if (!stored.has_config()) return;
  const Json& config = stored.config_json();
  const bool has_older = has_older_key(config) && has_tensor_with_leaf(stored, "weight_scale");
  // Beside dense weights, the file is left over from another model.
  const Path modelopt_file = stored.folder() / kModelOptFileName;
  const bool has_file =
      std::filesystem::exists(modelopt_file) &&
      (has_tensor_with_leaf(stored, "weight_scale") || has_tensor_with_leaf(stored, "k_scale"));
  if (!has_older && !has_file && !has_tensor_with_leaf(stored, "qweight")) return;
  if (!quantization_fields(stored.config()).keys().empty()) return;
  Json description = has_older  ? config.at(kOlderDescriptionKey)
                     : has_file ? read_modelopt_file(modelopt_file)
                                : read_side_description(stored.folder());
  if (description.is_null()) return;
  Json described = config;
  described[kDescriptionKey] = std::move(description);
  stored.replace_config(described);
}

void erase_descriptions(Json& config) {
  if (!config.is_object()) return;
  if (has_older_key(config)) config.erase(kOlderDescriptionKey);
  config.erase(kDescriptionKey);
  config.erase("expert_dtype");
  for (const auto& member : config.items()) {
    if (member.key().ends_with("_config")) erase_descriptions(member.value());
  }
}

bool has_expert_type(const Json& config) {
  const Json type = config.value("model_type", Json());
  return config.contains("expert_dtype") || type == "deepseek_v4" || type == "deepseek_v41";
}

}  // namespace shardpress
