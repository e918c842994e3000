#include <cmath>

#include "support/worker_test.h"

namespace shardpress {
namespace {

constexpr Index kHeadSize = 6;
constexpr Index kTokens = 640;
constexpr float kScale = 0.4F;

// Three query heads, starting with the second of a group of two.
class BlockedAttention : public WorkerTest, public testing::WithParamInterface<Index> {
 protected:
  [[nodiscard]] std::vector<double> plain(Index head, Index query, Index first_key) const {
    const Index own = head * kHeadSize * kTokens;
    const Index shared = (head + 1) / 2 * kHeadSize * kTokens;
    std::vector<double> result(kHeadSize);
    double mass = 0;
    for (Index key = first_key; key <= query; ++key) {
      double score = 0;
      for (Index i = 0; i < kHeadSize; ++i) {
        score += queries[own + i * kTokens + query] * keys[shared + i * kTokens + key];
      }
      const double weight = std::exp(kScale * score);
      mass += weight;
      for (Index i = 0; i < kHeadSize; ++i)
        result[i] += weight * values[shared + i * kTokens + key];
    }
    for (double& value : result) value /= mass;
    return result;
  }

  std::vector<float> queries = random_values(3 * kHeadSize * kTokens, 4);
  std::vector<float> keys = random_values(2 * kHeadSize * kTokens, 4);
  std::vector<float> values = random_values(2 * kHeadSize * kTokens);
};

TEST_P(BlockedAttention, MatchesAPlainSoftmax) {
  const Index window = GetParam();
  const std::vector<Range> samples{{0, 1}, {1, 38}, {38, kTokens}};
  const Buffer q(device, queries);
  const Buffer k(device, keys);
  const Buffer v(device, values);
  const Buffer output(device, std::vector<float>(queries.size(), NAN));
  device.attend({.queries = dense_view(q, 3 * kHeadSize, kTokens),
                 .keys = dense_view(k, 2 * kHeadSize, kTokens),
                 .values = dense_view(v, 2 * kHeadSize, kTokens),
                 .output = dense_view(output, 3 * kHeadSize, kTokens),
                 .samples = samples,
                 .head_size = kHeadSize,
                 .group_size = 2,
                 .first_in_group = 1,
                 .window = window,
                 .score_scale = kScale});
  const std::vector<float> found = output.download();
  for (const Range sample : samples) {
    for (Index query = sample.begin; query < sample.end; ++query) {
      const Index first = window == 0 ? sample.begin : std::max(sample.begin, query - window + 1);
      for (Index head = 0; head < 3; ++head) {
        const std::vector<double> expected = plain(head, query, first);
        for (Index i = 0; i < kHeadSize; ++i) {
          ASSERT_NEAR(found[(head * kHeadSize + i) * kTokens + query], expected[i], 1e-4) << query;
        }
      }
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Windows, BlockedAttention, testing::Values(0, 1, 17, 300));

using AttentionMemory = WorkerTest;

TEST_F(AttentionMemory, IsAsStatedWithPooledKeys) {
  if (!device.memory()) GTEST_SKIP() << "the CPU attends on its threads' stacks";
  const std::vector<Range> samples{{0, 1}, {1, 38}, {38, kTokens}};
  const Buffer inputs(device, random_values(3 * kHeadSize * kTokens));
  const Buffer<float> output(device, inputs.size());
  const Matrix head = dense_view(inputs, kHeadSize, kTokens);
  const Attention attention{.queries = dense_view(inputs, 3 * kHeadSize, kTokens),
                            .keys = head,
                            .values = head,
                            .output = dense_view(output, 3 * kHeadSize, kTokens),
                            .samples = samples,
                            .head_size = kHeadSize,
                            .group_size = 3,
                            .score_scale = kScale,
                            .pooled = head,
                            .pool_rate = 2};
  device.attend(attention);
  const DeviceMemory memory = device.memory().value();
  EXPECT_EQ(memory.peak - memory.used, device.attention_bytes(attention));
}

TEST_F(AttentionMemory, IsAsStatedForTheFusedKernel) {
  if (!device.memory()) GTEST_SKIP() << "the CPU attends on its threads' stacks";
  const std::vector<Range> samples{{0, 1}, {1, 38}, {38, kTokens}};
  const Buffer inputs(device, random_values(3 * kHeadSize * kTokens));
  const auto output = padded_buffer(device, 3 * kHeadSize, kTokens, Precision::kBfloat16);
  const Matrix head = dense_view(inputs, kHeadSize, kTokens);
  const Attention attention{
      .queries = dense_view(inputs, 3 * kHeadSize, kTokens),
      .keys = head,
      .values = head,
      .output = padded_view(output, 3 * kHeadSize, kTokens, Precision::kBfloat16),
      .samples = samples,
      .head_size = kHeadSize,
      .group_size = 3,
      .score_scale = kScale};
  device.attend(attention);
  const DeviceMemory memory = device.memory().value();
  EXPECT_EQ(memory.peak - memory.used, device.attention_bytes(attention));
}

}  // namespace
}  // namespace shardpress
