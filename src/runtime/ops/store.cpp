// Keeps layers' outputs as they are: MLA's latents and queries, and an expert's result.

#include "device/kernels/kernel.h"
#include "runtime/ops/op.h"

namespace shardpress {
namespace {

class StoreRunner : public OpRunner {
 public:
  StoreRunner(ShardedSite site, const StoreOp& op) : OpRunner(std::move(site)), op_(op) {}

  [[nodiscard]] std::vector<std::pair<ValueId, Partition>> writes() const override {
    std::vector<std::pair<ValueId, Partition>> values;
    for (std::size_t i = 0; i < op_.values.size(); ++i) {
      if (op_.values[i] != kResidual) values.emplace_back(op_.values[i], site_.layers[i]);
    }
    return values;
  }

  [[nodiscard]] Cost cost(const Load& load) const override {
    if (load.position.precision == Precision::kFloat32) return {};
    Index rows = 0;
    for (const Partition& layer : site_.layers) rows += load.own(layer);
    return Cost{.scratch = load.floats(rows)}.add(Phase::kForward, Unit::kValues,
                                                  load.values(rows));
  }

  // A GEMM writes float32, so a store in another precision is filled by way of a buffer.
  void run(const SitePass& pass) const override {
    Backend& device = pass.worker.device;
    std::vector<Buffer<float>> buffers(op_.values.size());
    pass.for_each_batch([&](const SiteBatch& batch) {
      std::vector<Matrix> outputs;
      std::vector<Convert> conversions;
      for (std::size_t i = 0; i < buffers.size(); ++i) {
        const Index rows = site_.layers[i].of(pass.worker.cluster.rank()).size();
        const Operand stored = pass.store(op_.values[i]).write(batch.number, rows);
        if (stored.precision == Precision::kFloat32) {
          outputs.push_back(stored.floats());
          continue;
        }
        if (buffers[i].size() == 0) buffers[i] = padded_buffer(device, rows, widest(pass.batches));
        conversions.push_back({padded_view(buffers[i], rows, batch.tokens), stored});
        outputs.push_back(conversions.back().input);
      }
      batch.project(outputs, 0);
      for (const Convert& conversion : conversions) device.launch(conversion);
    });
  }

 private:
  const StoreOp& op_;
};

}  // namespace

std::unique_ptr<OpRunner> make_runner(ShardedSite site, const StoreOp& op) {
  return std::make_unique<StoreRunner>(std::move(site), op);
}

}  // namespace shardpress
