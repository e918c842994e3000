#include "forward/stream.h"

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
  StreamRoom room{
      .device = Quota(GetParam()), .host = Quota(kOnHost), .scratch = testing::TempDir()};
  Stream stream(device, batches, kFeatures, Precision::kFloat32, room);
  Stream copy(device, batches, kFeatures, Precision::kFloat32, room);
  // By hand: strides of 48, 16, 48, 48, 16, 32, 48 and 32 floats, five rows each, twice.
  EXPECT_EQ(room.device.peak() + room.host.peak() + room.disk.peak(), 11520);
  EXPECT_LE(room.device.peak(), GetParam());
  EXPECT_LE(room.host.peak(), kOnHost);
  EXPECT_EQ(room.disk.peak() > 0, GetParam() + kOnHost < 11520);

  const Buffer hundreds(device, std::vector<float>(kFeatures, 100));
  for (Index i = 0; i < count; ++i) {
    device.launch(Fill{stream.write(i, i % kFeatures + 1).floats(), static_cast<float>(i)});
  }
  for (int pass = 0; pass < 2; ++pass) {
    for (Index i = 0; i < count; ++i) {
      device.launch(AddBias{stream.update(i).floats(), hundreds.data()});
    }
  }
  copy.assign(stream);
  for (Index i = 0; i < count; ++i) {
    const Operand values = copy.read(i);
    if (i + 1 < count) static_cast<void>(copy.read(i + 1));  // Must leave the view valid.
    EXPECT_EQ(values.rows, i % kFeatures + 1);
    expect_all(values, static_cast<float>(200 + i));
  }
  for (Index i = count - 1; i >= 0; i -= 3) expect_all(stream.read(i), static_cast<float>(200 + i));
}

INSTANTIATE_TEST_SUITE_P(Rooms, Streams, testing::Values(0, 1700, 7000, 20000));

}  // namespace
}  // namespace shardpress
