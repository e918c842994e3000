#include "transform/model_views.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "formats/released/description.h"

namespace shardpress {
namespace {

LazyTensor decoded_tensor(const StoredModel& model, const LogicalTensor& tensor) {
  const Checkpoint& files = model.checkpoint();
  if (tensor.is_stored_as_is()) return stored_tensor(files, tensor.name);
  LazyTensor result(tensor.dtype, tensor.shape, files.tensor(tensor.stored.front()).file,
                    [&model, &tensor](Range range) { return model.logical().read(tensor, range); });
  result.transposes = files.transposes();
  return result;
}

}  // namespace

ModelTensors stored_view(const StoredModel& model) {
  const Checkpoint& files = model.checkpoint();
  ModelTensors view{files.config_json(), files.folder()};
  for (const auto& [name, tensor] : model.logical().tensors()) {
    if (tensor.form == LogicalTensor::Form::kUnfused) continue;
    for (const std::string& part : tensor.stored) view.add(part, stored_tensor(files, part));
  }
  return view;
}

ModelTensors decoded_view(const StoredModel& model) {
  ModelTensors view{model.checkpoint().config_json(), model.checkpoint().folder()};
  erase_descriptions(view.config);
  for (const auto& [name, tensor] : model.logical().tensors()) {
    if (!tensor.scales_activations && tensor.form != LogicalTensor::Form::kFused)
      view.add(name, decoded_tensor(model, tensor));
  }
  return view;
}

void for_each_text_config(Json& config, const std::function<void(Json&)>& visit) {
  visit(config);
  const std::string key = nesting_key(Fields(config, kConfigName));
  if (!key.empty()) for_each_text_config(config[key], visit);
}

void untie(const StoredModel& model, Transformed& view) {
  const Architecture& architecture = model.architecture();
  if (!architecture.tied) return;
  for_each_text_config(view.model.config,
                       [](Json& config) { config["tie_word_embeddings"] = false; });
  if (architecture.head != architecture.embedding) return;
  const auto& [embedding, head] = *architecture.tied;
  const LazyTensor table = decoded_tensor(model, *model.logical().find(architecture.embedding));
  view.model.add(architecture.embedding == embedding ? head : embedding, table);
  view.notes.push_back(
      fmt::format("the head is no longer tied to the embedding, which adds a table of {} before "
                  "any quantization",
                  format_bytes(table.bytes())));
}

}  // namespace shardpress
