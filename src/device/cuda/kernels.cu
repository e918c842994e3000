#include "device/cuda/kernels.h"
#include "device/cuda/launch.cuh"
#include "device/kernels/kernel.h"

namespace shardpress::cuda {

namespace {

/// A batch of small GEMMs. cuBLAS would choose its kernel, and so its bits, by their number.
struct SmallGemms {
  /// A thread keeps this many rows of one column, so that it reads `b` once for all of them.
  static constexpr Index kRows = 8;

  Matrix a;
  Matrix b;
  Matrix c;
  bool transpose_a;
  bool transpose_b;
  float alpha;
  float beta;
  Repeats repeats;

  [[nodiscard]] Extent extent() const {
    return {repeats.count * ceil_div(c.rows, kRows), c.columns};
  }
  SHARDPRESS_HOST_DEVICE void operator()(Index piece, Index column, int /*lanes*/) const {
    const Index number = piece / ceil_div(c.rows, kRows);
    const Index first = piece % ceil_div(c.rows, kRows) * kRows;
    const float* left = a.data + number * repeats.a_step;
    const float* right = b.data + number * repeats.b_step;
    float sums[kRows] = {};
    for (Index k = 0; k < (transpose_a ? a.rows : a.columns); ++k) {
      const float y = right[transpose_b ? column * b.stride + k : k * b.stride + column];
      for (Index i = 0; i < kRows; ++i) {
        const Index row = first + i < c.rows ? first + i : first;
        sums[i] += left[transpose_a ? k * a.stride + row : row * a.stride + k] * y;
      }
    }
    for (Index i = 0; i < kRows && first + i < c.rows; ++i) {
      float* result = c.at(first + i, column) + number * repeats.c_step;
      *result = alpha * sums[i] + (beta != 0 ? beta * *result : 0);
    }
  }
};

}  // namespace

void repeat_gemm(const Gemm& first, Repeats repeats, cudaStream_t stream) {
  run(SmallGemms{first.a.floats(), first.b.floats(), first.c, first.transpose_a, first.transpose_b,
                 first.alpha, first.beta, repeats},
      stream);
}

void launch(const Kernel& kernel, cudaStream_t stream) {
  std::visit([&](const auto& functor) { run(functor, stream); }, kernel.functor);
}

cudaError_t probe_kernels() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, run_lanes<Fill>);
}

}  // namespace shardpress::cuda
