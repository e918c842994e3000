#include "runtime/chunked_scan.h"

#include "support/meter.h"
#include "support/worker_test.h"

namespace shardpress {
namespace {

class ChunkedScan : public WorkerTest, public testing::WithParamInterface<bool> {
 protected:
  static constexpr Index kHeads = 2;
  static constexpr Index kSize = 8;

  /// The peak bytes and the operations of one sample's scan, which must be as stated.
  std::pair<Index, Index> measure(Index length) {
    const Buffer ones(device, std::vector<float>(kHeads * kSize * length, 0.25F));
    const Buffer decays(device, std::vector<float>(kHeads * length, -0.5F));
    const Buffer<float> output(device, ones.size());
    const Matrix heads = dense_view(ones, kHeads * kSize, length);
    const std::array samples{Range{0, length}};
    const Scan scan{heads,
                    heads,
                    heads,
                    dense_view(decays, kHeads, length),
                    dense_view(ones, kHeads, length),
                    nullptr,
                    dense_view(output, kHeads * kSize, length),
                    samples,
                    kSize,
                    1,
                    0,
                    GetParam()};
    Meter meter(device);
    run_scan(meter, scan);
    const Index bytes = meter.take_peak();
    EXPECT_EQ(bytes, scan_bytes(scan));
    EXPECT_EQ(static_cast<double>(meter.flops()), scan_flops(scan) * static_cast<double>(length));
    return {bytes, meter.flops()};
  }
};

TEST_P(ChunkedScan, TakesConstantMemoryAndLinearWork) {
  const auto [bytes, flops] = measure(64);
  EXPECT_GT(bytes, 0);
  EXPECT_EQ(measure(1024), std::pair(bytes, 16 * flops));
}

INSTANTIATE_TEST_SUITE_P(DeltaRuleOrNot, ChunkedScan, testing::Bool());

}  // namespace
}  // namespace shardpress
