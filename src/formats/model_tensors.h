#pragma once

// What the readers and writers of other frameworks' layouts turn into one another.

#include <map>
#include <nlohmann/json.hpp>

#include "models/architecture.h"
#include "tensors/checkpoint.h"

namespace shardpress {

using TensorMap = std::map<std::string, LazyTensor>;

struct ModelTensors {
  Json config;
  /// The model's folder, which errors name.
  Path folder;
  TensorMap tensors;
  /// See `Checkpoint::notes`.
  std::vector<std::string> notes;

  [[nodiscard]] Fields fields() const { return {config, folder / kConfigName}; }
  /// Throws `InputError` if the tensor is missing or has another shape.
  [[nodiscard]] const LazyTensor& at(const std::string& name,
                                     const std::vector<Index>& shape) const;
  [[nodiscard]] Architecture describe() const;
  /// Throws `InputError` if the name is taken.
  void add(const std::string& name, const LazyTensor& tensor);

  /// Gives experts that are stored fused a tensor for each matrix.
  void unfuse_experts();
  /// The type that the config declares, or else that of the largest float tensor.
  [[nodiscard]] FloatType type() const;
};

/// A checkpoint of these tensors, which come from `files`.
[[nodiscard]] Checkpoint adopt(const ModelTensors& model, std::set<Path> files);

/// A tensor of a checkpoint, which must outlive it.
[[nodiscard]] LazyTensor stored_tensor(const Checkpoint& source, const std::string& name);

/// The tensors as they are stored. They keep the checkpoint alive.
[[nodiscard]] ModelTensors tensors_of(Checkpoint checkpoint);

}  // namespace shardpress
