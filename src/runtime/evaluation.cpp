#include "runtime/evaluation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <numeric>

#include "cluster/stop.h"
#include "device/kernels/kernel.h"
#include "runtime/dense_pass.h"
#include "runtime/head.h"
#include "runtime/packing.h"
#include "runtime/prediction.h"

namespace shardpress {
namespace {

// Each slice of tokens reads the weights again, which costs little beside multiplying by them.
constexpr Index kBatchesPerSlice = 32;

// For each head, the summaries of all ranks' tiles. Gaps are taken against the first head.
std::vector<std::vector<LogitSummary>> summarize(Worker worker, std::vector<Head>& heads,
                                                 const Batch& batch) {
  std::vector<TokenId> next_tokens(batch.tokens.begin() + 1, batch.tokens.end());
  next_tokens.push_back(0);
  const Buffer targets(worker.device, next_tokens);
  const Index tile = heads.front().vocabulary().tile();
  const Range own = heads.front().vocabulary().of(worker.cluster.rank());

  std::vector<Buffer<LogitSummary>> summaries;
  while (summaries.size() < heads.size())
    summaries.emplace_back(worker.device, ceil_div(own.size(), tile) * batch.size());
  for_each_piece(own, heads.front().most_rows(), [&](Range ids) {
    const Matrix first = heads.front().logits(ids);
    for (std::size_t i = 0; i < heads.size(); ++i) {
      worker.device.launch(SummarizeLogits{
          i == 0 ? first : heads[i].logits(ids), first, tile, ids.begin, targets.data(),
          summaries[i].data() + (ids.begin - own.begin) / tile * batch.size()});
    }
  });
  std::vector<std::vector<LogitSummary>> all;
  all.reserve(summaries.size());
  for (const auto& buffer : summaries) all.push_back(worker.cluster.concatenate(buffer.download()));
  return all;
}

struct Moments {
  double count = 0;
  double sum = 0;
  double squares = 0;

  void add(double value) {
    ++count;
    sum += value;
    squares += value * value;
  }
  [[nodiscard]] double mean() const { return sum / count; }
  [[nodiscard]] double standard_error() const {
    const double variance = std::max(0.0, squares / count - mean() * mean());
    return count > 1 ? std::sqrt(variance / (count - 1)) : 0;
  }
};

// Between two values, it interpolates.
double percentile(std::vector<float> values, double share) {
  std::ranges::sort(values);
  const double position = share * static_cast<double>(values.size() - 1);
  const auto below = static_cast<std::size_t>(position);
  return std::lerp(values[below], values[std::min(below + 1, values.size() - 1)],
                   position - static_cast<double>(below));
}

struct Totals {
  Moments loss;
  Moments reference_loss;
  Moments kl;
  Moments agreement;
  std::vector<float> kl_by_token;

  void add(const Batch& batch, const std::vector<std::vector<LogitSummary>>& summaries) {
    for (const Range sample : batch.samples) {
      for (Index token = sample.begin; token + 1 < sample.end; ++token) {
        const Prediction own = merge_tiles(summaries.front(), token, batch.size());
        loss.add(own.loss());
        if (summaries.size() == 1) continue;
        const Prediction reference = merge_tiles(summaries.back(), token, batch.size());
        const double divergence = reference.divergence_from(own);
        reference_loss.add(reference.loss());
        kl.add(divergence);
        kl_by_token.push_back(static_cast<float>(divergence));
        agreement.add(own.best == reference.best ? 1 : 0);
      }
    }
  }

  [[nodiscard]] Scores scores(Index samples) && {
    const double perplexity = std::exp(loss.mean());
    Scores result{static_cast<Index>(loss.count), samples, perplexity,
                  perplexity * loss.standard_error()};
    if (kl_by_token.empty()) return result;
    result.comparison = {std::exp(reference_loss.mean()), kl.mean(), kl.standard_error(),
                         percentile(std::move(kl_by_token), 0.99), agreement.mean()};
    return result;
  }
};

std::vector<CalibrationBatches> cut_into_slices(std::vector<Batch> batches, Index batch_tokens) {
  const Index slice_tokens = kBatchesPerSlice * batch_tokens;
  std::vector<CalibrationBatches> slices;
  Index tokens = slice_tokens;
  for (Batch& batch : batches) {
    if (tokens >= slice_tokens) {
      slices.emplace_back();
      tokens = 0;
    }
    tokens += batch.size();
    slices.back().all.push_back(std::move(batch));
    ++slices.back().fitted_count;
  }
  return slices;
}

// Each model's residual stream waits for the heads, which come when all blocks have run.
MemoryEstimate evaluation_memory(const RankPosition& position, const ScoredModels& models,
                                 const CalibrationBatches& batches, WaveShape wave) {
  MemoryEstimate estimate;
  StoreBytes residuals;
  Index heads = 0;
  Index summaries = 0;
  for (const StoredModel* model : models) {
    const Load load(position, model->architecture(), batches);
    estimate.raise_to(running_memory(load, *model, wave));
    residuals += load.store(load.own(load.sharding.residual()), Precision::kFloat32);
    heads += Head::bytes(load, *model) + SummaryBytes(load).device;
    summaries += SummaryBytes(load).host;
  }
  estimate.samples += residuals;
  estimate.working = std::max(estimate.working, heads);
  estimate.host += summaries;
  return estimate;
}

void check_finite(const Cluster& cluster, double loss, const StoredModel& model) {
  cluster.together([&] {
    if (std::isfinite(loss)) return;
    throw RunError(model.checkpoint().folder(), "its activations overflow float32",
                   "check that the weights are those of a trained model");
  });
}

}  // namespace

PassCost evaluation_cost(const RankPosition& position, const ScoredModels& models,
                         std::span<const Index> lengths, WaveShape wave) {
  const Index batch_tokens =
      position.processor.tile_sizes(models.front()->architecture().hidden).batch_tokens;
  std::vector<Batch> batches;
  for (const Index length : lengths) place_sample(length, 0, batch_tokens, batches);
  PassCost cost;
  Index tokens = 0;
  for (const CalibrationBatches& slice : cut_into_slices(std::move(batches), batch_tokens)) {
    tokens += count_tokens(slice.all);
    cost.memory.raise_to(evaluation_memory(position, models, slice, wave));
    for (const StoredModel* model : models) {
      const Load load(position, model->architecture(), slice);
      const Index head = load.own(load.sharding.vocabulary()) * load.model.hidden;
      ((cost.work += running_work(load, wave)) += reading_work(load, *model))
          .add(Phase::kForward, Unit::kGemmFlops, 2 * load.values(head));
    }
  }
  // Each token has its KL, and a growing list may be twice as long as it needs.
  cost.memory.host += blas_bytes(position.processor) + 2 * kFloatBytes * tokens;
  return cost;
}

MemoryPools plan_evaluation(Worker worker, const ScoredModels& models,
                            std::span<const Sample> samples, const BudgetRequest& request,
                            Log& log) {
  const char* temporary = std::getenv("TMPDIR");
  const Budget budget =
      settle_budget(worker, request, temporary != nullptr ? temporary : "/tmp", log);
  const Cluster& cluster = worker.cluster;
  const std::vector<Index> lengths = lengths_of(samples);
  const Index tokens = std::reduce(lengths.begin(), lengths.end());
  const MemoryPlan memory_plan =
      plan_memory(budget, wanted_wave(models.front()->architecture(), cluster.size(), budget),
                  [&](WaveShape wave) {
                    MemoryEstimate estimate =
                        evaluation_cost(RankPosition::of(worker), models, lengths, wave).memory;
                    estimate.host += resting_bytes(worker.device, *models.front(), tokens) +
                                     (models.size() > 1 ? header_bytes(*models.back()) : 0);
                    return most_of_ranks(cluster, estimate);
                  });
  const Index neighbours =
      std::ranges::count(cluster.gather_text(Cluster::host()), Cluster::host());
  cluster.together([&] {
    if (memory_plan.shortfall) throw InputError(*memory_plan.shortfall);
    if (request.scratch.empty() && memory_plan.most_scratch > 0)
      check_scratch_folder(budget.scratch, log);
    check_scratch_space(memory_plan, neighbours, 0, log);
  });
  return memory_plan.pools;
}

Scores evaluate(Worker worker, const ScoredModels& models, std::span<const Sample> samples,
                MemoryPools pools, Log& log) {
  const StoredModel& model = *models.front();
  const Index batch_tokens = worker.device.tile_sizes(model.architecture().hidden).batch_tokens;
  const std::vector<CalibrationBatches> slices =
      cut_into_slices(make_batches(samples, batch_tokens), batch_tokens);

  Index steps_per_slice = 1;
  for (const StoredModel* each : models) steps_per_slice += std::ssize(each->architecture().blocks);
  Progress progress(log, std::ssize(slices) * steps_per_slice);

  Totals totals;
  for (const CalibrationBatches& slice : slices) {
    const std::string part = fmt::format("part {}/{}", &slice - slices.data() + 1, slices.size());

    std::vector<ActivationStore> stores;
    stores.reserve(models.size());
    for (const StoredModel* each : models) {
      stores.push_back(run_model(worker, *each, slice, pools, {[&](Index block) {
                                   worker.cluster.together([] { stop_if_asked(); });
                                   progress.step_done(
                                       fmt::format("{}, {}block {}/{}", part,
                                                   each == &model ? "" : "reference ", block + 1,
                                                   each->architecture().blocks.size()));
                                 }}));
    }
    std::vector<Head> heads;
    heads.reserve(models.size());
    for (const StoredModel* each : models) heads.emplace_back(worker, *each, widest(slice.all));
    for (Index batch = 0; batch < std::ssize(slice.all); ++batch) {
      for (std::size_t i = 0; i < heads.size(); ++i) heads[i].select(stores[i].read(batch));
      totals.add(slice.all[batch], summarize(worker, heads, slice.all[batch]));
    }
    check_finite(worker.cluster, totals.loss.sum, model);
    check_finite(worker.cluster, totals.reference_loss.sum, *models.back());
    progress.step_done(part + ", scored");
  }

  return std::move(totals).scores(std::ssize(samples));
}

}  // namespace shardpress
