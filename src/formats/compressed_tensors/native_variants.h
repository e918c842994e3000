#pragma once

#include "formats/compressed_tensors/quantized_layout.h"

namespace shardpress {

/// The layout of a module under the method `fp8`, whose config leaves much to the tensors: the
/// names of scales, what shares a scale if there are no blocks, and whether the codes are FP4.
/// Nothing if the module has no scales.
[[nodiscard]] std::optional<QuantizedLayout> native_variant(QuantizedLayout declared,
                                                            const Checkpoint& source,
                                                            const std::string& module);

}  // namespace shardpress
