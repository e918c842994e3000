#pragma once

#include <string>
#include <vector>

#include "models/architecture.h"
#include "models/tensor_names.h"

namespace shardpress {

/// The two tables at the ends of a model, and all else.
enum class Role : std::uint8_t { kBody, kHead, kEmbedding };

/// Linear layers that serving engines fuse, or one that stands alone.
struct FusedSet {
  std::vector<LinearSpec> layers;
  /// Whether it stays dense unless a job includes it: in a tower or a prediction layer, or a small
  /// mixer.
  bool on_request = false;
  /// Whether that is only the choice of `Family::dense`, which release 0.2.0 did not make.
  bool by_family = false;
  /// For experts that are stored fused, the tensor that holds these layers.
  std::string stored_in;
  /// The head and the embedding are listed only for a job that quantizes them.
  Role role = Role::kBody;
};

/// The layers that a job can compress. Unlike an `Architecture`, every model has one.
struct Inventory {
  std::string family;
  std::vector<FusedSet> sets;
  /// Tensors that seem to hold experts, and cannot be split into layers. A job must ignore them.
  std::vector<std::string> unsplit_experts;
  /// What the names in each block start with, in the order of the blocks.
  std::vector<std::string> blocks;
  /// The query and KV heads; 1 each if the config does not say.
  Index heads = 1;
  Index kv_heads = 1;
  /// Whether the layers were found by their names alone, without a family's description.
  bool by_names = true;

  [[nodiscard]] std::vector<const LinearSpec*> linears() const;
  /// Whether its layers are stored transposed, as GPT-2's are.
  [[nodiscard]] bool has_conv1d() const {
    return !sets.empty() && sets.front().layers.front().transposed;
  }
};

/// The layers of `architecture`, which may be null, and those that the names of the model's
/// `matrices` reveal. See `Family::dense` for `dense`. Throws `InputError`.
[[nodiscard]] Inventory take_inventory(const Fields& config, const Architecture* architecture,
                                       std::vector<TensorShape> matrices,
                                       std::span<const std::string_view> dense);

/// Whether a module or tensor is in a tower, or in a layer that predicts further tokens.
[[nodiscard]] bool is_auxiliary(const Fields& config, const std::string& name);

}  // namespace shardpress
