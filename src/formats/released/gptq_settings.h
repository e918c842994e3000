#pragma once

#include "base/fields.h"

namespace shardpress {

/// What the config of AutoGPTQ, GPTQModel or AutoAWQ says.
struct GptqSettings {
  bool is_awq = false;
  Index bits = 4;
  /// -1 for whole rows.
  Index group_size = -1;
  /// Whether every zero point is the middle of the grid.
  bool symmetric = false;
  /// Whether a group may be other than a run of columns.
  bool reordered = false;
  /// Whether zero points are stored less one, as in GPTQ's first format.
  bool has_lowered_zeros = false;
  /// Whether some layers have bits or groups of their own, which their tensors then tell.
  bool varies = false;

  /// Throws `InputError` at a variant that is packed otherwise.
  [[nodiscard]] static GptqSettings read(const Fields& config, bool is_awq);
};

}  // namespace shardpress
