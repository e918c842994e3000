#include "runtime/dense_pass.h"

#include "runtime/embedding.h"
#include "runtime/walk.h"

namespace shardpress {
namespace {

Track embedded_track(Worker worker, const StoredModel& model, Batches batches,
                     ActivationPool& pool) {
  ActivationStore residual = embed(worker, model, batches, pool);
  return worker.cluster.agreed(
      [&] { return Track(worker, model.architecture(), std::move(residual), pool); });
}

/// `held` is the largest of these blocks, and `scratch` the most that running one takes.
Cost running_cost(const Load& load, std::span<const BlockSpec> blocks) {
  Cost most;
  for (const BlockSpec& block : blocks) {
    most.held = std::max(most.held, block_bytes(load, block));
    if (block.mixture) most += Track::route_cost(load, *block.mixture);
    most += BlockExecutor::outside_cost(load, block);
    for (const Site& site : block.sites) {
      // A compressed model may quantize its layers' inputs, in a copy.
      most += {.scratch = BlockExecutor::advance_cost(load, block, site).peak() +
                          load.operands(site.groups * site.columns())};
    }
  }
  return most;
}

double experts_of_rank(const Load& load) {
  return real(ceil_div(std::ssize(load.model.mixture()->experts),
                       Index{load.position.ranks} * load.position.groups));
}

}  // namespace

DensePass::DensePass(Worker worker, const StoredModel& model, const CalibrationBatches& batches,
                     MemoryPools& pools)
    : track(embedded_track(worker, model, batches.all, pools.samples)),
      executor(worker.cluster.agreed([&] {
        const Architecture& architecture = model.architecture();
        return BlockExecutor(worker, architecture, architecture.blocks, batches.all, pools.samples);
      })),
      reader(worker, model) {}

ActivationStore run_model(Worker worker, const StoredModel& model,
                          const CalibrationBatches& batches, MemoryPools& pools,
                          const PassHooks& hooks) {
  const Architecture& architecture = model.architecture();
  DensePass pass(worker, model, batches, pools);
  Track& track = pass.track;
  for (Index index = 0; index < std::ssize(architecture.blocks); ++index) {
    const Block block = pass.reader.next();
    Walk walk{&pass.executor, track.stores()};
    walk.route = [&] { track.route(worker, pass.executor, block, batches); };
    if (hooks.cached) walk.cached = std::bind_front(hooks.cached, index);
    walk_block(block, walk);
    if (const std::optional<MixtureSpec>& mixture = block.spec->mixture) {
      if (hooks.routed) hooks.routed(track.routing);
      run_mixture(worker, model, *block.spec, track.routing, {Flow::of(track, *mixture, true)},
                  pools, {[&](const ExpertJob& job) {
                    job.run(architecture, 0);
                    if (hooks.expert_done) hooks.expert_done(job);
                  }});
      walk_block(block, walk.after_experts());
    }
    if (hooks.block_done) hooks.block_done(index);
  }
  return std::move(track.residual);
}

MemoryEstimate running_memory(const Load& load, const StoredModel& model, WaveShape wave,
                              Index flows) {
  const Architecture& architecture = model.architecture();
  const Index ahead = load.position.processor.memory() ? 1 : 0;
  const Cost block = running_cost(load, architecture.blocks);
  const Index resident = (1 + ahead) * block.held;
  MemoryEstimate estimate{
      .working = std::max(embedding_bytes(load), resident + block.scratch),
      .samples = BlockExecutor::store_bytes(load) += Track::other_bytes(load),
      .host = Track::routing_bytes(load) + std::max(2 * embedding_bytes(load), ahead * block.held)};
  if (const MixtureSpec* mixture = architecture.mixture()) {
    const Cost expert = running_cost(load.of_expert(), std::span(mixture->experts).first(1));
    add_waves(load, wave, {{.scratch = expert.scratch}, flows, inner_features(load), expert.held},
              resident, estimate);
  }
  return estimate;
}

Cost running_work(const Load& load, WaveShape wave) {
  Cost work;
  for (const BlockSpec& block : load.model.blocks) {
    work += BlockExecutor::outside_cost(load, block);
    for (const Site& site : block.sites) work += BlockExecutor::advance_cost(load, block, site);
    if (!block.mixture) continue;
    (work += Track::route_cost(load, *block.mixture)) += Dispatch::cost(load, wave).repeated(2);
    const BlockSpec& expert = block.experts().front();
    for (const Site& site : expert.sites) {
      work += BlockExecutor::advance_cost(load.of_expert(), expert, site)
                  .repeated(experts_of_rank(load));
    }
  }
  return {.work = work.work};
}

Cost reading_work(const Load& load, const StoredModel& model) {
  Cost work;
  for (const BlockSpec& block : load.model.blocks) {
    work += BlockReader::cost(load, model, block);
    if (!block.mixture) continue;
    work += BlockReader::cost(load.of_expert(), model, block.experts().front())
                .repeated(experts_of_rank(load));
  }
  return {.work = work.work};
}

}  // namespace shardpress
