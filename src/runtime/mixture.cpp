#include "runtime/mixture.h"

#include <deque>
#include "runtime/block_reader.h"

namespace shardpress {
namespace {

void work_on_own(Worker worker, const StoredModel& model, const BlockSpec& block,
                 const std::vector<Index>& own, std::deque<Dispatch>& dispatches,
                 MemoryPools& pools, const MixtureWork& work) {
  const Cluster lone;
  const Worker alone{lone, worker.device, worker.precision};
  std::vector<const BlockSpec*> specs;
  specs.reserve(own.size());
  for (const Index number : own) specs.push_back(&block.experts()[number]);
  const int lanes = static_cast<int>(std::min<Index>(pools.wave.lanes, std::ssize(own)));
  BlockReader in_order(alone, model, specs);
  worker.device.side_by_side(std::ssize(own), lanes, [&](Index i) {
    if (lanes > 1 && i + lanes < std::ssize(own)) prefetch(alone, model, *specs[i + lanes]);
    Block expert = lanes > 1 ? BlockReader(alone, model, {specs[i]}).next() : in_order.next();
    ExpertJob job{alone, own[i], expert, {}, pools.experts};
    for (Dispatch& dispatch : dispatches) job.tokens.push_back(&dispatch.tokens_of(own[i]));
    work.expert(job);
  });
}

}  // namespace

BlockExecutor ExpertJob::executor(const Architecture& model, std::size_t flow) const {
  return {worker, model, {expert.spec, 1}, tokens[flow]->batches.all, pool};
}

void ExpertJob::run(const Architecture& model, std::size_t flow) const {
  executor(model, flow).advance(expert, kMlpSites, tokens[flow]->values.value());
}

void run_mixture(Worker worker, const StoredModel& model, const BlockSpec& block,
                 const Routing& routing, const std::vector<Flow>& flows, MemoryPools& pools,
                 const MixtureWork& work) {
  const Cluster& all = worker.cluster.whole();
  const Architecture& architecture = model.architecture();
  const auto enter = [&](Phase phase) {
    if (work.clock != nullptr) work.clock->enter(phase);
  };
  for (const Wave& wave :
       plan_waves(routing, architecture.hidden, all.size(), pools.wave, pools.load)) {
    enter(Phase::kExchange);
    std::deque<Dispatch> dispatches;
    all.together([&] {
      for (const Flow& flow : flows)
        dispatches.emplace_back(worker, architecture, *flow.routing, wave, pools.experts);
    });
    for (std::size_t i = 0; i < flows.size(); ++i) dispatches[i].send(*flows[i].inputs);

    enter(Phase::kExperts);
    std::vector<Index> own;
    for (Index expert = wave.experts.begin; expert < wave.experts.end; ++expert) {
      if (wave.owner_of(expert) == all.rank()) own.push_back(expert);
    }
    all.together([&] { work_on_own(worker, model, block, own, dispatches, pools, work); });

    enter(Phase::kExchange);
    for (std::size_t i = 0; i < flows.size(); ++i) {
      if (flows[i].residual != nullptr) dispatches[i].bring_back(*flows[i].residual);
    }
    dispatches.clear();
    if (work.wave_done) work.wave_done();
  }
}

}  // namespace shardpress
