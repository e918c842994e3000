#include "runtime/activation_store.h"

#include "device/kernels/kernel.h"
#include "support/worker_test.h"

namespace shardpress {
namespace {

constexpr Index kFeatures = 5;

// The parameter is the room on the device: none, for some batches, or for all. Of the rest, some
// fit on the host.
class Streams : public WorkerTest, public testing::WithParamInterface<Index> {
 protected:
  static std::vector<Batch> ragged_batches() {
    std::vector<Batch> result;
    for (const Index size : {40, 7, 33, 40, 1, 25, 40, 18}) {
      result.push_back({std::vector<TokenId>(size), {{0, size}}});
    }
    return result;
  }

  void expect_all(Operand values, float expected) {
    const Buffer<float> copy(device, values.rows * values.columns);
    device.launch(Convert{values.floats(), dense_view(copy, values.rows, values.columns)});
    EXPECT_EQ(copy.download(), std::vector(copy.size(), expected));
  }

  std::vector<Batch> batches = ragged_batches();
  Index count = std::ssize(batches);
};

TEST_P(Streams, KeepTheirValuesWhereverTheyLive) {
  constexpr Index kOnHost = 3000;
  ActivationPool pool{
      .device = Quota(GetParam()), .host = Quota(kOnHost), .scratch = testing::TempDir()};
  ActivationStore store(device, batches, kFeatures, Precision::kFloat32, pool);
  ActivationStore copy(device, batches, kFeatures, Precision::kFloat32, pool);
  // By hand: strides of 48, 16, 48, 48, 16, 32, 48 and 32 floats, five rows each, twice.
  EXPECT_EQ(pool.device.peak() + pool.host.peak() + pool.disk.peak(), 11520);
  EXPECT_LE(pool.device.peak(), GetParam());
  EXPECT_LE(pool.host.peak(), kOnHost);
  EXPECT_EQ(pool.disk.peak() > 0, GetParam() + kOnHost < 11520);

  const Buffer hundreds(device, std::vector<float>(kFeatures, 100));
  for (Index i = 0; i < count; ++i) {
    device.launch(Fill{store.write(i, i % kFeatures + 1).floats(), static_cast<float>(i)});
  }
  for (int pass = 0; pass < 2; ++pass) {
    for (Index i = 0; i < count; ++i) {
      device.launch(AddBias{store.update(i).floats(), hundreds.data()});
    }
  }
  copy.assign(store);
  for (Index i = 0; i < count; ++i) {
    const Operand values = copy.read(i);
    if (i + 1 < count) static_cast<void>(copy.read(i + 1));  // Must leave the view valid.
    EXPECT_EQ(values.rows, i % kFeatures + 1);
    expect_all(values, static_cast<float>(200 + i));
  }
  for (Index i = count - 1; i >= 0; i -= 3) expect_all(store.read(i), static_cast<float>(200 + i));
}

INSTANTIATE_TEST_SUITE_P(MemoryPools, Streams, testing::Values(0, 1700, 7000, 20000));

}  // namespace
}  // namespace shardpress
