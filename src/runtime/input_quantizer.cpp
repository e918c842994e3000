#include "runtime/input_quantizer.h"

#include "device/kernels/kernel.h"

namespace shardpress {

InputQuantizer::InputQuantizer(Worker worker, const std::optional<ActivationQuantizer>& quantizer,
                               Index features, Index tokens)
    : worker_(worker), quantizer_(quantizer) {
  if (quantizer) values_ = padded_buffer(worker.device, features, tokens, worker.precision);
}

Operand InputQuantizer::operator()(Operand input) const {
  if (!quantizer_) return input;
  const Operand output = padded_view(values_, input.rows, input.columns, worker_.precision);
  worker_.device.launch(QuantizeActivations{input, output, *quantizer_});
  return output;
}

}  // namespace shardpress
