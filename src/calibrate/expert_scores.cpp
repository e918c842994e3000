#include "calibrate/expert_scores.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>

#include "cluster/stop.h"
#include "device/kernels/kernel.h"
#include "runtime/dense_pass.h"

namespace shardpress {
namespace {

CalibrationBatches fitted_only(CalibrationBatches batches) {
  batches.all.resize(batches.fitted_count);
  batches.any_held_out = false;
  return batches;
}

// Collective. For each expert, the weights of its tokens in the order in which it gets them.
std::vector<std::vector<float>> routing_weights(Worker worker, const Routing& routing) {
  const std::vector<RoutedToken> tokens = routing.tokens.download();
  std::vector<std::vector<float>> all;
  for (const Route& route : routing.routes) {
    std::vector<float>& weights = all.emplace_back();
    for (const Route::Segment& segment : route.segments) {
      for (Index i = segment.entries.begin; i < segment.entries.end; ++i)
        weights.push_back(tokens[i].weight);
    }
    if (worker.groups() > 1) weights = worker.data_parallel->concatenate(weights);
  }
  return all;
}

double contribution_of(const ExpertJob& job, const std::vector<float>& weights, bool is_weighed) {
  Backend& device = job.worker.device;
  ActivationStore& outputs = job.tokens.front()->values.value();
  const Buffer<FeatureStatistic> columns(device, std::ssize(weights));
  Index first = 0;
  for (Index batch = 0; batch < std::ssize(outputs.batches()); ++batch) {
    const Operand output = outputs.read(batch);
    const PaddedMatrix floats(device, output.rows, output.columns);
    device.launch(Combine{output, {}, 0, floats.view()});
    device.launch(MeasureColumns{floats.view(), output.rows, columns.data() + first});
    first += output.columns;
  }
  const std::vector<FeatureStatistic> norms = columns.download();
  double sum = 0;
  for (std::size_t i = 0; i < norms.size(); ++i)
    sum += (is_weighed ? 1 : std::abs(weights[i])) * std::sqrt(norms[i].squares);
  return sum;
}

}  // namespace

std::map<std::string, std::vector<ExpertUse>> measure_experts(Worker worker,
                                                              const StoredModel& model,
                                                              const CalibrationBatches& batches,
                                                              MemoryPools& pools, Log& log) {
  const std::vector<BlockSpec>& blocks = model.architecture().blocks;
  const bool weighs_input = model.architecture().mixture()->weighs_input;
  const Cluster& all = worker.cluster.whole();
  Progress progress(log, std::ssize(blocks));
  std::map<std::string, std::vector<ExpertUse>> uses;
  std::vector<std::vector<float>> weights;
  // One rank has each expert, so the bits of its sum are added to zeros.
  std::vector<Index> own;
  PassHooks hooks;
  hooks.routed = [&](const Routing& routing) {
    weights = routing_weights(worker, routing);
    own.assign(weights.size(), 0);
  };
  hooks.expert_done = [&](const ExpertJob& job) {
    own[job.number] = std::bit_cast<Index>(contribution_of(job, weights[job.number], weighs_input));
  };
  hooks.block_done = [&](Index block) {
    const std::vector<Index> sums = blocks[block].mixture ? all.sum(own) : std::vector<Index>();
    all.together([&] {
      stop_if_asked();
      for (std::size_t i = 0; i < sums.size(); ++i) {
        const auto sum = std::bit_cast<double>(sums[i]);
        uses[blocks[block].name()].push_back({sum, std::ssize(weights[i])});
        if (std::isfinite(sum)) continue;
        throw RunError(model.checkpoint().folder(),
                       "the outputs of " + blocks[block].experts()[i].name() + " overflow float32",
                       "check that the weights are those of a trained model");
      }
    });
    progress.step_done(fmt::format("scored the experts of block {}/{}", block + 1, blocks.size()));
  };
  static_cast<void>(run_model(
      worker, model, fitted_only(batches).share(worker.group(), worker.groups()), pools, hooks));
  return uses;
}

PassCost measuring_experts_cost(const RankPosition& position, const StoredModel& model,
                                const CalibrationBatches& batches, WaveShape wave) {
  const CalibrationBatches fitted = fitted_only(batches);
  const Load load(position, model.architecture(), fitted);
  const MixtureSpec& mixture = *load.model.mixture();
  MemoryEstimate memory = running_memory(load, model, wave);
  memory.samples += load.store(load.own(load.sharding.residual()), Precision::kFloat32);
  // At worst, all tokens go to one expert.
  const Index norms = load.all_tokens * Index{sizeof(FeatureStatistic)};
  const Index measuring = wave.lanes * (load.floats(mixture.features()) + norms);
  memory.beside_wave += measuring;
  memory.working = std::max(memory.working, memory.beside_wave);
  memory.host += blas_bytes(position.processor) + wave.lanes * norms +
                 2 * load.all_tokens * mixture.rule.top_k * Index{sizeof(RoutedToken)};
  return {memory, running_work(load, wave) += reading_work(load, model)};
}

}  // namespace shardpress
