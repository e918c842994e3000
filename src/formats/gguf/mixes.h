#pragma once

// llama.cpp's conventions for which tensors of a file get more bits than its base type.

#include <map>
#include <string>

#include "formats/gguf/tensor_table.h"
#include "quant/scheme.h"

namespace shardpress {

/// The `general.file_type` of a scheme that `gguf_scheme_named` knows.
[[nodiscard]] int gguf_file_type(std::string_view scheme);

class GgufMix {
 public:
  /// Two of the rules depend on whether the weights are calibrated.
  GgufMix(const GgufArchitecture& kind, const Architecture& model,
          const std::vector<GgufEntry>& entries, bool is_calibrated);

  /// The codec that the mix of this scheme gives a matrix, before `fitting_codec`.
  [[nodiscard]] const BlockCodec& codec_for(const Scheme& scheme, const GgufEntry& entry) const;

 private:
  [[nodiscard]] std::string_view for_values(std::string_view mix, std::string_view base,
                                            Index number) const;
  [[nodiscard]] std::string_view for_down(std::string_view mix, std::string_view base,
                                          Index block) const;
  [[nodiscard]] std::string_view for_attention_output(std::string_view mix,
                                                      std::string_view base) const;

  Index blocks_;
  Index experts_;
  bool is_calibrated_;
  bool is_tied_;
  /// Whether at least four heads share their keys and values.
  bool shares_heads_;
  bool is_70b_;
  /// The number of each matrix that gives attention's values.
  std::map<std::string, Index> values_;
};

/// The codec itself, or its stand-in if its blocks do not divide the columns; null if none does.
[[nodiscard]] const BlockCodec* fitting_codec(const BlockCodec& codec, const GgufEntry& entry);

}  // namespace shardpress
