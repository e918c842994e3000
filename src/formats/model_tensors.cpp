#include "formats/model_tensors.h"

#include <fmt/format.h>

#include "base/remedies.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "tensors/expert_views.h"

namespace shardpress {

const LazyTensor& ModelTensors::at(const std::string& name, const std::vector<Index>& shape) const {
  const auto found = tensors.find(name);
  if (found == tensors.end())
    throw InputError(folder, "has no tensor '" + name + "', which config.json calls for",
                     kWrongConfig);
  if (found->second.shape == shape) return found->second;
  throw InputError(found->second.file,
                   fmt::format("tensor '{}' has shape {}, but config.json calls for {}", name,
                               format_shape(found->second.shape), format_shape(shape)),
                   kWrongConfig);
}

Architecture ModelTensors::describe() const {
  return describe_architecture(
      fields(), {.contains = [&](const std::string& name) { return tensors.contains(name); },
                 .count = std::ssize(tensors)});
}

void ModelTensors::add(const std::string& name, const LazyTensor& tensor) {
  if (tensors.try_emplace(name, tensor).second) return;
  throw InputError(tensor.file, "holds tensor '" + name + "' twice", "keep only one of the two");
}

void ModelTensors::unfuse_experts() {
  ShapesByName floats;
  for (const auto& [name, tensor] : tensors)
    note_for_mixtures(name, tensor.dtype, tensor.shape, floats);
  const std::vector<FusedMixture> mixtures = find_fused_mixtures(fields(), floats);
  check_split_count(mixtures, std::ssize(tensors),
                    [&](const std::string& name) { return tensors.at(name).file; });
  for (const FusedMixture& mixture : mixtures) {
    for (const auto& [from, to] : mixture.renames) add(to, tensors.extract(from).mapped());
    for (const FusedTensor& fused : mixture.stored) {
      for (const auto& [name, part] : split_experts(fused, tensors.extract(fused.name).mapped()))
        add(name, part);
    }
  }
}

FloatType ModelTensors::type() const { return type_of_model(fields(), tensors); }

Checkpoint adopt(const ModelTensors& model, std::set<Path> files) {
  Checkpoint checkpoint = Checkpoint::in_memory(model.config, model.folder, std::move(files));
  for (const auto& [name, tensor] : model.tensors) checkpoint.add_lazy(name, tensor);
  for (const std::string& note : model.notes) checkpoint.add_note(note);
  checkpoint.note_rearranged();
  return checkpoint;
}

LazyTensor stored_tensor(const Checkpoint& source, const std::string& name) {
  const SourceTensor& stored = source.tensor(name);
  LazyTensor tensor(stored.dtype, stored.shape, stored.file, [&source, &stored](Range range) {
    const Range bits = range.scaled(stored.dtype.bits);
    return source.read(stored, {bits.begin / 8, bits.end / 8});
  });
  source.add_shortcut(name, tensor);
  return tensor;
}

ModelTensors tensors_of(Checkpoint checkpoint) {
  const auto source = std::make_shared<const Checkpoint>(std::move(checkpoint));
  ModelTensors model{source->config_json(), source->folder()};
  model.notes = source->notes();
  for (const auto& [name, stored] : source->tensors()) {
    const LazyTensor own = stored_tensor(*source, name);
    LazyTensor tensor =
        own.derived(own.dtype, own.shape, [source, own](Range range) { return own.read(range); });
    tensor.turned = own.turned;
    model.add(name, tensor);
  }
  return model;
}

}  // namespace shardpress
