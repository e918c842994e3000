#pragma once

// llama.cpp's architectures, and the keys by which a GGUF file describes a model.

#include <functional>
#include <string>
#include <vector>

#include "base/file.h"
#include "models/architecture.h"

namespace shardpress {

struct GgufArchitecture {
  /// The value of `general.architecture`.
  std::string_view name;
  std::vector<std::string_view> model_types;
  /// The class of the first of them in transformers, without "ForCausalLM".
  const char* class_stem;
  /// Whether llama.cpp rotates neighbouring features of a head, where the source pairs its halves.
  bool pairs_neighbours = false;
  /// Its name for `post_attention_layernorm`.
  const char* second_norm = "ffn_norm";
};

/// Throws `InputError` at a family that has none.
[[nodiscard]] const GgufArchitecture& gguf_architecture_of(const Fields& config);
/// Throws `InputError` at a name that is not known.
[[nodiscard]] const GgufArchitecture& gguf_architecture_named(const Fields& keys);

/// What a GGUF file says of its model.
struct GgufDescription {
  /// Its keys.
  const Json& keys;
  /// The file that errors name.
  Path file;
  /// The shapes of its tensors.
  ShapesByName shapes;
  /// The values of `rope_freqs.weight`, which divide RoPE's frequencies; empty if there is none.
  std::vector<float> rope_factors;
};

/// The keys that describe the model's arithmetic. `config` is the language model's.
[[nodiscard]] Json make_gguf_keys(const GgufArchitecture& kind, const Architecture& model,
                                  const Fields& config);
[[nodiscard]] std::vector<float> gguf_rope_factors(const GgufArchitecture& kind,
                                                   const Architecture& model);

/// The config.json of the model that llama.cpp runs for such a file. Throws `InputError`.
[[nodiscard]] Json config_of_gguf(const GgufDescription& file);
/// The model of a config that `config_of_gguf` gave.
[[nodiscard]] Architecture describe_gguf(const GgufDescription& file, const Json& config);

/// The first thing in which two models compute otherwise, in words; empty if there is none. A
/// sliding window counts only if it is shorter than the second model's context.
[[nodiscard]] std::string first_difference(const Architecture& source, const Architecture& served);

}  // namespace shardpress
