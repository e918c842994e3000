#include "forward/dense_pass.h"

#include "forward/embedding.h"
#include "forward/mixture.h"

namespace shardpress {

DensePass::DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                     Rooms& rooms)
    : residual(embed(worker, model, batches.all, rooms.samples)),
      sweeper(worker.cluster.agreed([&] {
        const Architecture& architecture = model.architecture();
        return Sweeper(worker, architecture, architecture.blocks, batches.all, rooms.samples);
      })),
      mixed(worker.cluster.agreed([&] {
        return make_mixture_inputs(worker, model.architecture(), batches.all, rooms.samples);
      })),
      reader(worker, model) {}

Stream run_model(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                 Rooms& rooms, const std::function<void(Index block)>& block_done) {
  const Architecture& architecture = model.architecture();
  DensePass pass(worker, model, batches, rooms);
  for (Index index = 0; index < std::ssize(architecture.blocks); ++index) {
    const Block block = pass.reader.next();
    pass.sweeper.advance(block, kAttentionSites, pass.residual);
    const Routing routing = route(worker, pass.sweeper, block, batches, pass.residual, pass.mixed);
    pass.sweeper.advance(block, kMlpSites, pass.residual);
    run_mixture(worker, model, *block.spec, routing, {{&routing, &pass.mixed, &pass.residual}},
                rooms, {[&](const ExpertJob& job) { job.run(architecture, 0); }});
    block_done(index);
  }
  return std::move(pass.residual);
}

}  // namespace shardpress
