#include "runtime/generation.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "device/kernels/kernel.h"
#include "runtime/dense_pass.h"
#include "runtime/head.h"
#include "runtime/prediction.h"

namespace shardpress {
namespace {

constexpr Index kSamplesInStep = 256;

/// Batches with one column for each sample, and no tokens yet.
CalibrationBatches lay_out_step(Index samples) {
  CalibrationBatches step;
  for_each_piece({0, samples}, kSamplesInStep, [&](Range some) {
    Batch& batch = step.all.emplace_back(Batch{.first_sample = some.begin, .position = 0});
    for (Index i = 0; i < some.size(); ++i) batch.samples.push_back({i, i + 1});
  });
  step.fitted_count = std::ssize(step.all);
  return step;
}

/// One store holds the KV caches of all blocks, with the step's batches once for each, so that it
/// can spill as one.
struct CacheLayout {
  CacheLayout(const RankPosition& position, const Architecture& model, Batches step, Index length) {
    for (const BlockSpec& block : model.blocks) {
      firsts.push_back(std::ssize(batches.all));
      if (block.attention() == nullptr) continue;
      rows =
          std::max(rows, length * cached_rows(*block.attention(), position.rank, position.ranks));
      for (const Batch& batch : step) batches.all.push_back({.samples = {{0, batch.size()}}});
    }
  }

  CalibrationBatches batches;
  /// The first batch of each block.
  std::vector<Index> firsts;
  Index rows = 0;
};

// Empty if a site needs nothing of earlier tokens but their keys and values.
std::string why_not_stepped(const Site& site, Index length) {
  if (std::holds_alternative<ScanOp>(site.then)) return "keeps a recurrent state";
  if (std::holds_alternative<NgramGateOp>(site.then)) return "reads n-grams";
  const auto* op = std::get_if<AttentionOp>(&site.then);
  if (op != nullptr && op->pooled) return "pools its keys";
  if (op == nullptr || !op->indexer || length <= op->indexer->kept * op->indexer->unit()) return {};
  return fmt::format("chooses among its keys from token {} on",
                     op->indexer->kept * op->indexer->unit());
}

// Collective. The next token of each of a batch's samples.
std::vector<TokenId> draw_tokens(Worker worker, const StoredModel& model, Head& head,
                                 const Batch& batch, std::uint64_t seed) {
  const Index tile = head.vocabulary().tile();
  const Range own = head.vocabulary().of(worker.cluster.rank());
  const Buffer unscored(worker.device, batch.tokens);
  const Buffer<LogitSummary> summaries(worker.device, ceil_div(own.size(), tile) * batch.size());
  for_each_piece(own, head.most_rows(), [&](Range ids) {
    const Matrix logits = head.logits(ids);
    worker.device.launch(AddGumbelNoise{logits, seed, ids.begin, batch.first_sample});
    worker.device.launch(
        SummarizeLogits{logits, logits, tile, ids.begin, unscored.data(),
                        summaries.data() + (ids.begin - own.begin) / tile * batch.size()});
  });
  const std::vector<LogitSummary> all = worker.cluster.concatenate(summaries.download());
  return worker.cluster.agreed([&] {
    std::vector<TokenId> tokens;
    for (Index sample = 0; sample < batch.size(); ++sample) {
      const Prediction drawn = merge_tiles(all, sample, batch.size());
      if (!std::isfinite(drawn.log_mass)) {
        throw RunError(model.checkpoint().folder(), "its activations overflow float32",
                       "check that the weights are those of a trained model");
      }
      tokens.push_back(drawn.best);
    }
    return tokens;
  });
}

}  // namespace

void check_generation(const StoredModel& model, const Generation& generation) {
  for (const BlockSpec& block : model.architecture().blocks) {
    for (const Site& site : block.sites) {
      const std::string why = why_not_stepped(site, generation.length);
      if (why.empty()) continue;
      throw InputError(model.checkpoint().folder(),
                       fmt::format("a '{}' model cannot write its own samples here, since {} {}",
                                   model.architecture().family, block.name(), why),
                       "remove 'calibration.generate'; to the same end, add a file of text that "
                       "the model wrote in an engine to 'calibration.data'");
    }
  }
}

std::vector<Sample> generate(Worker worker, const StoredModel& model, const Generation& generation,
                             MemoryPools& pools, const std::function<void(Index)>& step_done) {
  CalibrationBatches step = lay_out_step(generation.samples);
  for (Batch& batch : step.all) batch.tokens.assign(batch.size(), generation.start);
  const CacheLayout layout(RankPosition::of(worker), model.architecture(), step.all,
                           generation.length);
  ActivationStore cache = worker.cluster.agreed([&] {
    return ActivationStore(worker.device, layout.batches.all, layout.rows, worker.precision,
                           pools.samples);
  });
  std::vector<Sample> samples(generation.samples, {generation.start});
  for (Index position = 0; position + 1 < generation.length; ++position) {
    for (Batch& batch : step.all) batch.position = position;
    const auto cached = [&](Index block, Index batch) {
      const Index place = layout.firsts[block] + batch;
      return position == 0 ? cache.write(place, layout.rows) : cache.update(place);
    };
    ActivationStore residual = run_model(worker, model, step, pools, {.cached = cached});
    Head head(worker, model, widest(step.all));
    for (Batch& batch : step.all) {
      head.select(residual.read(&batch - step.all.data()));
      batch.tokens = draw_tokens(worker, model, head, batch, split_mix(generation.seed, position));
      for (Index i = 0; i < batch.size(); ++i)
        samples[batch.first_sample + i].push_back(batch.tokens[i]);
    }
    step_done(position);
  }
  return samples;
}

PassCost generation_cost(const RankPosition& position, const StoredModel& model,
                         const Generation& generation, WaveShape wave) {
  const Architecture& architecture = model.architecture();
  const CalibrationBatches step = lay_out_step(generation.samples);
  const CacheLayout layout(position, architecture, step.all, generation.length);
  const Load load(position, architecture, step);
  const StoreBytes cache =
      Load(position, architecture, layout.batches).store(layout.rows, position.precision);

  MemoryEstimate memory = running_memory(load, model, wave);
  (memory.samples += cache) += load.store(load.own(load.sharding.residual()), Precision::kFloat32);
  Index features = 0;
  for (const BlockSpec& block : architecture.blocks) {
    if (const AttentionOp* op = block.attention())
      features = std::max(features, ceil_div(op->heads, position.ranks) * op->value_size);
  }
  memory.working = std::max(memory.working + load.floats(features),
                            Head::bytes(load, model) + SummaryBytes(load).device);
  memory.host += SummaryBytes(load).host + blas_bytes(position.processor);

  // Drawing a token takes a hash and two logarithms for each logit.
  constexpr double kDrawing = 40;
  const Index ids = load.own(load.sharding.vocabulary());
  const double of_head = real(ids * architecture.hidden);
  Cost work = running_work(load, wave);
  (work += reading_work(load, model))
      .add(Phase::kRead, Unit::kReadBytes,
           of_head * model.logical().find(architecture.head)->dtype.bits / 8)
      .add(Phase::kRead, Unit::kDecodedWeights, of_head)
      .add(Phase::kForward, Unit::kGemmFlops, 2 * of_head * real(load.tokens))
      .add(Phase::kForward, Unit::kValues,
           kDrawing * load.values(ids) + real(cache.whole / bytes_per_value(position.precision)));
  return {memory, work.repeated(real(generation.length - 1))};
}

}  // namespace shardpress
