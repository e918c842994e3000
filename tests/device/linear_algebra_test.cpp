#include <cmath>

#include "support/worker_test.h"

namespace shardpress {
namespace {

class LinearAlgebra : public WorkerTest {
 protected:
  bool factors(Matrix matrix) {
    const Buffer<std::int32_t> failed(device, 1);
    device.cholesky(matrix, failed.data());
    return failed.download().front() == 0;
  }
};

TEST_F(LinearAlgebra, ProductsMatchPlainSumsAcrossCalls) {
  constexpr Index kRows = 7;
  constexpr Index kDepth = 19;
  constexpr Index kColumns = 1100;
  const std::vector<float> a = random_values(kRows * kDepth);
  const std::vector<float> b = random_values(kColumns * kDepth);
  const std::vector<float> c = random_values(kRows * kColumns);
  const Buffer left(device, a);
  const Buffer right(device, b);
  const Buffer result(device, c);
  device.gemm(std::vector{Gemm{.a = dense_view(left, kRows, kDepth),
                               .b = dense_view(right, kColumns, kDepth),
                               .c = dense_view(result, kRows, kColumns),
                               .transpose_b = true,
                               .alpha = -2,
                               .beta = 1}});
  const std::vector<float> found = result.download();
  for (Index i = 0; i < kRows * kColumns; ++i) {
    double sum = 0;
    for (Index k = 0; k < kDepth; ++k)
      sum += a[i / kColumns * kDepth + k] * b[i % kColumns * kDepth + k];
    ASSERT_NEAR(found[i], c[i] - 2 * sum, 1e-4) << i;
  }
}

TEST_F(LinearAlgebra, CholeskyRecoversAKnownFactorOverSeveralPanels) {
  constexpr Index kSize = 301;
  std::vector<float> factor = random_values(kSize * kSize, 0.05F);
  std::vector<float> matrix(kSize * kSize, NAN);  // The upper triangle must not matter.
  for (Index i = 0; i < kSize; ++i) {
    factor[i * kSize + i] += 2;
    for (Index j = 0; j <= i; ++j) {
      double sum = 0;
      for (Index k = 0; k <= j; ++k) sum += factor[i * kSize + k] * factor[j * kSize + k];
      matrix[i * kSize + j] = static_cast<float>(sum);
    }
  }
  const Buffer buffer(device, matrix);
  ASSERT_TRUE(factors(dense_view(buffer, kSize, kSize)));
  const std::vector<float> found = buffer.download();
  for (Index i = 0; i < kSize; ++i) {
    for (Index j = 0; j <= i; ++j) ASSERT_NEAR(found[i * kSize + j], factor[i * kSize + j], 1e-5);
  }
}

TEST_F(LinearAlgebra, CholeskyReportsAnIndefiniteMatrix) {
  const Buffer buffer(device, std::vector<float>{1, 2, 2, 1});
  EXPECT_FALSE(factors(dense_view(buffer, 2, 2)));
}

}  // namespace
}  // namespace shardpress
