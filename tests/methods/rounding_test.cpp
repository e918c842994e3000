#include "methods/quantize/rounding.h"

#include "formats/compressed_tensors/quantized_layout.h"
#include "support/worker_test.h"

namespace shardpress {
namespace {

// Expected bytes are those that compressed-tensors writes for this BF16 row.
class Rounding : public WorkerTest {
 protected:
  void quantize(const std::string& name) {
    std::vector<float> row{0.5F, -1, 0.25F, 0, 0.75F, -0.125F, 1.5F, -0.0078125F};
    row.resize(128);
    const Scheme& scheme = scheme_named(name);
    const Buffer values(device, row);
    const Matrix weights = dense_view(values, 1, 128);
    QuantizedRows matrix =
        std::move(choose_scales(worker, {weights}, scheme.weights, FloatType::kBF16)[0]);
    round_to_grid(device, weights, FloatType::kBF16, matrix);
    EXPECT_EQ(values.download(), matrix.download().decoded());
    QuantizedLayout::of(scheme).store(device, {"m", 1, 128}, 0, matrix, 1, pieces_);
  }

  void expect_start(const std::string& tensor, const std::vector<int>& expected) {
    std::vector<int> found;
    for (const std::byte byte : pieces_.at("m." + tensor).bytes())
      found.push_back(std::to_integer<int>(byte));
    found.resize(expected.size());
    EXPECT_EQ(found, expected) << tensor;
  }

 private:
  TensorPieces pieces_;
};

TEST_F(Rounding, W4A16) {
  quantize("W4A16");
  expect_start("weight_scale", {0x4D, 0x3E});
  expect_start("weight_packed", {0x3A, 0x89, 0x7C, 0x8F, 0x88});
}

TEST_F(Rounding, W4A16Asymmetric) {
  quantize("W4A16_ASYM");
  expect_start("weight_scale", {0x2B, 0x3E});
  expect_start("weight_zero_point", {0x06, 0, 0, 0});
  expect_start("weight_packed", {0x09, 0x68, 0x5A, 0x6F, 0x66});
}

TEST_F(Rounding, W8A16) {
  quantize("W8A16");
  expect_start("weight_scale", {0x41, 0x3C});
  expect_start("weight_packed", {0xAA, 0x2B, 0x95, 0x80, 0xC0, 0x75, 0xFF, 0x7F});
}

TEST_F(Rounding, W8A8) {
  quantize("W8A8");
  expect_start("weight", {0x2A, 0xAB, 0x15, 0x00, 0x40, 0xF5, 0x7F, 0xFF});
}

TEST_F(Rounding, Fp8) {
  quantize("FP8");
  expect_start("weight_scale", {0x5B, 0x3B});
  expect_start("weight", {0x71, 0xF9, 0x69, 0x00, 0x76, 0xE1, 0x7E, 0xC1});
}

TEST_F(Rounding, SiblingsShareAPerTensorScale) {
  const Buffer gate(device, std::vector<float>{1, -56});
  const Buffer up(device, std::vector<float>{-224, 3});
  const auto matrices = choose_scales(worker, {dense_view(gate, 1, 2), dense_view(up, 1, 2)},
                                      scheme_named("FP8").weights, FloatType::kF32);
  EXPECT_EQ(matrices[0].affines.download()[0].scale, 0.5F);
  EXPECT_EQ(matrices[1].affines.download()[0].scale, 0.5F);
}

TEST(Grid, AnAllZeroGroupGetsTheTypesEpsilon) {
  EXPECT_EQ(integer_grid(4).fit_symmetric(0, FloatType::kBF16).scale, 0x1p-7F);
  const Affine affine = integer_grid(4).fit_asymmetric(0, 0, FloatType::kF16);
  EXPECT_EQ(affine.scale, 0x1p-10F);
  EXPECT_EQ(affine.zero_point, 0);
}

}  // namespace
}  // namespace shardpress
