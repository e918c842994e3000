#pragma once

// The layers of AutoGPTQ, GPTQModel and AutoAWQ, seen as those of compressed-tensors. All three
// store [inputs, outputs]. GPTQ packs codes down the inputs and AWQ along the outputs, and both
// pack zero points along the outputs.

#include <set>

#include "formats/compressed_tensors/quantized_layout.h"
#include "formats/released/gptq_settings.h"

namespace shardpress {

struct RepackedLayer {
  LinearSpec linear;
  QuantizedLayout layout;
  /// The tensors in the files that hold it, with the codes first.
  std::vector<std::string> stored;
  /// The tensors that `layout` reads. They refer to the checkpoint, which must not move.
  NamedTensors views;
};

/// The layers of these modules, with scales in `type`, to which a loader casts them. Throws
/// `InputError` if the tensors do not fit the settings. Reading a view throws if their values
/// contradict the settings.
[[nodiscard]] std::vector<RepackedLayer> repack_layers(const Checkpoint& source,
                                                       const GptqSettings& settings,
                                                       const std::set<std::string>& modules,
                                                       FloatType type);

}  // namespace shardpress
