#include <cmath>
#include <functional>

#include "device/kernels/kernel.h"
#include "support/worker_test.h"

namespace shardpress {
namespace {

using Kernels = WorkerTest;

TEST(Exponential, IsWithinAFewUnitsOfTheLibrary) {
  for (int step = -87'000; step <= 88'000; ++step) {
    const float x = static_cast<float>(step) / 1000;
    ASSERT_NEAR(exponential(x) / std::exp(static_cast<double>(x)), 1, 3.6e-7) << x;
  }
  EXPECT_EQ(exponential(0), 1);
  EXPECT_EQ(exponential(-INFINITY), 0);
}

// This file is not optimized, so the expected values come from scalar instructions.
TEST_F(Kernels, VectorAndScalarRoundingAgreeOnEveryBfloat16) {
  constexpr Index kCount = 1 << 16;
  std::vector<float> inputs(kCount);
  for (Index i = 0; i < kCount; ++i) inputs[i] = bf16_to_float(static_cast<std::uint16_t>(i));
  for (const Grid grid :
       {integer_grid(3), integer_grid(4), integer_grid(8), fp4_grid(), fp8_grid()}) {
    for (const FloatType type : {FloatType::kBF16, FloatType::kF16, FloatType::kF32}) {
      for (const Affine affine :
           {Affine{1, 0}, Affine{0.0033416748046875F, grid.floating ? 0.0F : -2.0F}}) {
        const Buffer weights(device, inputs);
        const Buffer affines(device, std::vector{affine});
        const Buffer<std::uint8_t> codes(device, kCount);
        device.launch(RoundToGrid{dense_view(weights, 1, kCount), kCount, affines.data(), grid,
                                  type, type, codes.data()});
        const std::vector<std::uint8_t> bytes = codes.download();
        const std::vector<float> decoded = weights.download();
        for (Index i = 0; i < kCount; ++i) {
          const float code = grid.encode(inputs[i], affine, {type});
          const float expected = decode(code, affine, {type});
          if (std::isnan(inputs[i])) {  // Its sign and payload are the processor's choice.
            ASSERT_EQ(is_finite(decoded[i]), is_finite(expected)) << i;
            continue;
          }
          ASSERT_EQ(bytes[i], grid.to_byte(code)) << i;
          ASSERT_EQ(bits_of(decoded[i]), bits_of(expected)) << i;
        }
      }
    }
  }
}

TEST_F(Kernels, NonlinearitiesFollowTheirDefinitions) {
  const std::vector<std::pair<Activation, std::function<double(double)>>> definitions{
      {Activation::kSilu, [](double x) { return x / (1 + std::exp(-x)); }},
      {Activation::kGelu, [](double x) { return x * std::erfc(-x / std::sqrt(2)) / 2; }},
      {Activation::kGeluTanh,
       [](double x) {
         return x * (1 + std::tanh(std::sqrt(2 / M_PI) * (x + 0.044715 * x * x * x))) / 2;
       }},
      {Activation::kRelu, [](double x) { return std::max(x, 0.0); }}};
  std::vector<float> inputs = random_values(999, 3);
  inputs.insert(inputs.end(), {-1e6F, -200, 200, 1e6F});
  for (const auto& definition : definitions) {
    const Buffer values(device, inputs);
    const Matrix row = dense_view(values, 1, values.size());
    device.launch(Activate{row, {}, row, definition.first});
    const std::vector<float> found = values.download();
    for (std::size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_NEAR(found[i], definition.second(inputs[i]), 2e-6) << inputs[i];
    }
  }
}

// The CPU runs vectorized strips, and a GPU its own code. This file is built without optimization,
// and calls the same functors a lane at a time.
TEST_F(Kernels, EveryBackEndGivesTheBitsOfPlainScalarCode) {
  constexpr Index kRows = 6;
  constexpr Index kColumns = 149;
  const std::vector<float> inputs = random_values(kRows * kColumns, 3);
  const std::vector<float> gains = random_values(kRows);
  const Buffer device_gains(device, gains);
  const auto compare = [&](const auto& kernel_on) {
    const Buffer strips(device, inputs);
    device.launch(kernel_on(dense_view(strips, kRows, kColumns), device_gains.data()));
    std::vector<float> lanes = inputs;
    auto kernel = kernel_on(Matrix{lanes.data(), kRows, kColumns, kColumns}, gains.data());
    for (Index row = 0; row < kernel.extent().rows; ++row) {
      for (Index lane = 0; lane < kernel.extent().lanes; ++lane) {
        if constexpr (teamwork_of<decltype(kernel)>() == Teamwork::kNone) {
          kernel(row, lane, 1);
        } else {
          kernel(row, lane, 1, Solo{});
        }
      }
    }
    EXPECT_NE(lanes, inputs);
    EXPECT_EQ(strips.download(), lanes);
  };
  // Runs this short are added in the same order by any team.
  compare([](Matrix x, const float* gain) { return Normalize{x, x, 3, gain, gain, 1e-5F}; });
  compare([](Matrix x, const float*) { return Activate{x, {}, x, Activation::kSilu}; });
  compare([](Matrix x, const float*) { return Activate{x, {}, x, Activation::kGelu}; });
  compare([](Matrix x, const float*) { return QuantizeActivations{x, x, {fp8_grid()}}; });
}

TEST_F(Kernels, ActivationsGetAScalePerToken) {
  // Tokens are columns. By hand, the scales are 127.5 / 127.5 = 1 and 0.5, and ties go to even.
  const Buffer values(device, std::vector<float>{-127.5F, 63.75F, 0, 2.5F, 0.75F, 0});
  const Matrix matrix = dense_view(values, 2, 3);
  device.launch(QuantizeActivations{matrix, matrix, {integer_grid(8)}});
  EXPECT_EQ(values.download(), (std::vector<float>{-128, 63.5F, 0, 2, 1, 0}));
}

}  // namespace
}  // namespace shardpress
