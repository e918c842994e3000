// The residual add. It happens inside the GEMM unless a norm or a multiplier comes first.

#include "device/kernels/kernel.h"
#include "runtime/ops/op.h"

namespace shardpress {
namespace {

class ResidualRunner : public OpRunner {
 public:
  ResidualRunner(ShardedSite site, const ResidualOp& op) : OpRunner(std::move(site)), op_(op) {}

  [[nodiscard]] Cost cost(const Load& load) const override {
    const Index rows = load.own(site_.layers.front());
    Cost cost = Cost().add(Phase::kForward, Unit::kValues, load.values(rows));
    if (site_.spec.adds_in_place()) return cost;
    const Index gathered = op_.norm ? op_.norm->size : 0;
    cost.scratch = load.floats(rows + gathered);
    return cost
        .add(Phase::kForward, Unit::kGatheredBytes,
             load.gathered(load.values(gathered * kFloatBytes)))
        .add(Phase::kForward, Unit::kValues, Norm::kValuesPerFeature * load.values(gathered));
  }

  void run(const SitePass& pass) const override {
    ActivationStore& residual = pass.store(kResidual);
    if (site_.spec.adds_in_place()) {
      return pass.for_each_batch([&](const SiteBatch& batch) {
        batch.project({residual.update(batch.number).floats()}, 1);
      });
    }
    Backend& device = pass.worker.device;
    const Partition& layer = site_.layers.front();
    const Range rows = layer.of(pass.worker.cluster.rank());
    const Index tokens = widest(pass.batches);
    const Buffer<float> own = padded_buffer(device, rows.size(), tokens);
    const Buffer<float> gathered = padded_buffer(device, op_.norm ? layer.rows() : 0, tokens);
    pass.for_each_batch([&](const SiteBatch& batch) {
      Matrix output = padded_view(own, rows.size(), batch.tokens);
      batch.project({output}, 0);
      if (op_.norm) {
        const Matrix whole = padded_view(gathered, layer.rows(), batch.tokens);
        all_gather_rows(pass.worker, layer, output, whole)();
        pass.block.norm(*op_.norm).apply(device, whole, whole);
        output = whole.row_range(rows);
      }
      const Operand sums = residual.update(batch.number);
      device.launch(Combine{sums, output, op_.scale, sums});
    });
  }

 private:
  const ResidualOp& op_;
};

}  // namespace

std::unique_ptr<OpRunner> make_runner(ShardedSite site, const ResidualOp& op) {
  return std::make_unique<ResidualRunner>(std::move(site), op);
}

}  // namespace shardpress
