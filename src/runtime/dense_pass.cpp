#include "runtime/dense_pass.h"

#include "runtime/embedding.h"
#include "runtime/mixture.h"

namespace shardpress {

DensePass::DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                     MemoryPools& pools)
    : residual(embed(worker, model, batches.all, pools.samples)),
      executor(worker.cluster.agreed([&] {
        const Architecture& architecture = model.architecture();
        return BlockExecutor(worker, architecture, architecture.blocks, batches.all, pools.samples);
      })),
      mixed(worker.cluster.agreed([&] {
        return make_mixture_inputs(worker, model.architecture(), batches.all, pools.samples);
      })),
      reader(worker, model) {}

ActivationStore run_model(Worker worker, const StoredModel& model,
                          const CalibrationBatches& batches, MemoryPools& pools,
                          const std::function<void(Index block)>& block_done) {
  const Architecture& architecture = model.architecture();
  DensePass pass(worker, model, batches, pools);
  for (Index index = 0; index < std::ssize(architecture.blocks); ++index) {
    const Block block = pass.reader.next();
    pass.executor.advance(block, kAttentionSites, pass.residual);
    const Routing routing = route(worker, pass.executor, block, batches, pass.residual, pass.mixed);
    pass.executor.advance(block, kMlpSites, pass.residual);
    run_mixture(worker, model, *block.spec, routing, {{&routing, &pass.mixed, &pass.residual}},
                pools, {[&](const ExpertJob& job) { job.run(architecture, 0); }});
    block_done(index);
  }
  return std::move(pass.residual);
}

}  // namespace shardpress
