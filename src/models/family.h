#pragma once

#include <span>
#include <string_view>

#include "models/architecture.h"

namespace shardpress {

/// The names of the module that holds a block's MLP or experts, and of an MLP's layers. An MLP that
/// is not gated has no gate, and one whose first layer holds both has no up.
struct ExpertNames {
  const char* mixture;
  const char* gate;
  const char* up;
  const char* down;
};
constexpr ExpertNames kUsualNames{"mlp", "gate_proj", "up_proj", "down_proj"};

/// How a model type's releases store routed experts.
struct ExpertStorage {
  /// The sets of tensor names that fused_experts.cpp spells out.
  enum class Fused : std::uint8_t { kNo, kInMemory, kParallel, kStacked, kAria, kDbrx };
  enum class Orientation : std::uint8_t { kPlain, kTransposed, kEither };

  /// Set if transformers loads unquantized experts only fused.
  Fused fused = Fused::kNo;
  Orientation orientation = Orientation::kPlain;
  /// Whether the gate's and up's outputs alternate.
  bool interleaved = false;
  /// The names of experts that are stored one by one.
  ExpertNames split = kUsualNames;
  /// Whether transformers reads even unquantized experts only split, if the format is
  /// compressed-tensors.
  bool is_split_for_compressed_tensors = false;
};

/// All that the program knows of one model type. Each is defined by a file in families/.
struct Family {
  /// The config's `model_type`.
  std::string_view model_type;
  /// Throws `InputError`.
  Architecture (*describe)(const Fields& config, const TensorNames& tensors);
  /// How its experts are stored, if that is unusual. It also holds for the model types whose names
  /// begin with this one's.
  std::optional<ExpertStorage> experts;
  /// The last parts of the names of layers, or of their holders, that stay dense unless included.
  std::span<const std::string_view> dense;
  /// See `is_listed_by_names`.
  bool listed_by_names = true;
  /// Whether it honours `per_layer_config`.
  bool reads_layer_settings = false;
};

[[nodiscard]] std::span<const Family* const> families();
/// Null if there is none. The type of a multimodal model's language model may end in "_text".
[[nodiscard]] const Family* family_named(std::string_view model_type);
/// The family of a config's language model, or null.
[[nodiscard]] const Family* find_family(const Fields& config);
/// For any model type, with or without a family.
[[nodiscard]] ExpertStorage storage_of(const Fields& config);

}  // namespace shardpress
