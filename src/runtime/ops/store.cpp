// A site whose layers' outputs are all kept as they are, which the executor sees to.
#include "runtime/ops/op.h"

namespace shardpress {
namespace {

class StoreRunner : public OpRunner {
 public:
  using OpRunner::OpRunner;

  [[nodiscard]] Cost cost(const Load& /*load*/) const override { return {}; }

  void run(const SitePass& pass) const override {
    pass.for_each_batch([](const SiteBatch& batch) { batch.project({}, 0); });
  }
};

}  // namespace

std::unique_ptr<OpRunner> make_runner(ShardedSite site, const StoreOp& /*op*/) {
  return std::make_unique<StoreRunner>(std::move(site));
}

}  // namespace shardpress
