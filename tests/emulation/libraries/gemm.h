#pragma once

#include <cublas_v2.h>

#include "emulation/core/region.h"
#include "emulation/core/scheduler.h"

namespace emulation {

/// A batch of column-major matrices. `rows` and `columns` describe what is stored.
struct Operand {
  const void* data;
  cudaDataType type;
  bool transposed;
  Index rows;
  Index columns;
  Index leading;
  Index stride;

  [[nodiscard]] Index element_bytes() const { return type == CUDA_R_32F ? 4 : 2; }
  [[nodiscard]] Region matrix(Index index) const {
    return {bytes_at(data) + index * stride * element_bytes(), rows * element_bytes(), columns,
            leading * element_bytes()};
  }
};

struct Gemm {
  Operand a;
  Operand b;
  Operand c;
  Index depth;
  Index batch;
  bool strided;
  float alpha = 1;
  float beta = 0;
  bool tf32 = false;
  /// Whether partial sums may be rounded to the type of C.
  bool narrow_sums = false;
  Region workspace;
};

/// Faults on whatever the manual forbids, and notes the use of the operands.
void check_operands(const Gemm& gemm, Stream& stream);

/// As with cuBLAS, the bits depend on the shapes, strides, alignments, batch count and workspace
/// size, and not on a GEMM's place in the batch.
void compute(const Gemm& gemm);

}  // namespace emulation
