#pragma once

// The parts of the CPU back end; `Backend` states their contracts.

#include "device/backend.h"

namespace shardpress::cpu {

/// Keeps the BLAS on its calling thread; its own threading would change the bits.
void make_blas_single_threaded();
[[nodiscard]] std::string describe_blas();

/// One BLAS call, on the calling thread.
void gemm(const Gemm& problem);
void gemm(std::span<const Gemm> gemms, int threads);
[[nodiscard]] bool cholesky(Matrix matrix, int threads);
void attend(const Attention& attention, int threads);
void launch(const Kernel& kernel, int threads);

}  // namespace shardpress::cpu
