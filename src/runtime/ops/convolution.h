#pragma once

#include "device/kernels/kernel.h"
#include "runtime/ops/op.h"

namespace shardpress {

/// Convolves each sample of a batch, without the activation function. The input's first row is the
/// feature `first`, counted from the convolution's own first.
inline void convolve(const OpPass& pass, const ConvolutionSpec& spec, Index first, Index batch,
                     Matrix input, Matrix output) {
  if (input.rows == 0) return;
  const Index feature = spec.first + first;
  for (const Range sample : pass.batches[batch].samples) {
    pass.worker.device.launch(Convolve{input.column_range(sample), output.column_range(sample),
                                       pass.block.constant(spec.weight) + feature * spec.taps(),
                                       pass.block.constant(spec.bias, feature), spec.taps(),
                                       spec.dilation});
  }
}

}  // namespace shardpress
