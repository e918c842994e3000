#pragma once

#include <optional>

#include "device/buffer.h"
#include "quant/grid.h"

namespace shardpress {

/// Gives a layer's inputs as an engine will, which quantizes them if there is a quantizer.
class InputQuantizer {
 public:
  /// Takes inputs of at most this shape.
  InputQuantizer(Worker worker, const std::optional<ActivationQuantizer>& quantizer, Index features,
                 Index tokens);

  /// The result is valid until the next call.
  [[nodiscard]] Operand operator()(Operand input) const;

 private:
  Worker worker_;
  std::optional<ActivationQuantizer> quantizer_;
  Buffer<std::byte> values_;
};

}  // namespace shardpress
