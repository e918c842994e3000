#include "run/block_walk.h"

#include <fmt/format.h>

#include <mutex>
#include <nlohmann/json.hpp>
#include <set>
#include <utility>

#include "calibrate/committed_block.h"
#include "calibrate/survey.h"
#include "cluster/stop.h"
#include "plan/calibration.h"
#include "resume/snapshots.h"
#include "run/kept_files.h"
#include "run/passes.h"
#include "runtime/block_reader.h"

namespace shardpress {

void BlockEncoder::add(const CompressedLayer& layer, TensorPieces& pieces) const {
  const Linear& linear = *layer.linear;
  const LinearSpec& spec = *linear.spec;
  if (const std::optional<QuantizedLayout> layout = plan_.layout_of(spec.module)) {
    layout->store(worker_.device, spec, linear.rows.begin, *layer.quantized, layer.input_scale,
                  pieces);
  } else if (plan_.method.changes(spec.module)) {
    pieces.emplace(spec.weight(),
                   store_floats(worker_.device, linear.values.span(), model_.weight_type(spec)));
  }
}

void BlockEncoder::add(const Block& block, const BlockOutcome& outcome,
                       TensorPieces& pieces) const {
  if (plan_.method.smoothing && worker_.group() == 0) {
    for (const auto& [name, values] :
         smoothed_values(plan_.method, block, worker_.cluster.is_root()))
      pieces.emplace(name, store_floats(worker_.device, values, vector_type(model_, name)));
  }
  if (!outcome.cache_scales || !worker_.cluster.whole().is_root()) return;
  const auto [keys, values] = *outcome.cache_scales;
  const auto [key_scale, value_scale] =
      cache_scales(*block.spec, plan_.dialect(), plan_.method.type);
  const FloatType type = float_type_of(key_scale.dtype).value();
  pieces.emplace(key_scale.name, narrow(std::array{keys}, type));
  pieces.emplace(value_scale.name, narrow(std::array{values}, type));
}

BlockWalk::BlockWalk(Worker worker, const StoredModel& model, const Plan& plan,
                     const CalibrationBatches& batches, MemoryPools pools,
                     std::function<Index()> spare_bytes, Log& log)
    : worker_(worker),
      all_(worker.cluster.whole()),
      model_(model),
      plan_(plan),
      log_(log),
      batches_(batches.share(worker.group(), worker.groups())),
      pools_(std::move(pools)),
      spare_bytes_(std::move(spare_bytes)) {
  if (plan.statistics) check_statistics(*plan.statistics);
}

void BlockWalk::check_statistics(const SavedStatistics& saved) const {
  saved.check_model(worker_.cluster, model_);
  const Provenance& origin = saved.provenance();
  if (origin.device == worker_.device.describe() &&
      origin.precision == precision_name(worker_.precision)) {
    return;
  }
  log_.info(
      fmt::format("the statistics were taken in {} on {}, so a run from the text would differ here",
                  origin.precision, origin.device));
}

Survey BlockWalk::survey() {
  return plan_.statistics ? survey_model(worker_.cluster, model_, *plan_.statistics)
                          : survey_model(worker_, model_, batches_, pools_, log_);
}

const ShardGroup& BlockWalk::shards_of(const BlockSpec& block) const {
  const std::vector<std::string>& prefixes = model_.inventory().blocks;
  return plan_.shards.at(std::ranges::find(prefixes, block.prefix) - prefixes.begin() + 1);
}

std::vector<ShardGroup> BlockWalk::other_shards(const History& earlier) const {
  std::set<const ShardGroup*> walked;
  for (const BlockSpec& block : model_.architecture().blocks) walked.insert(&shards_of(block));
  std::vector<ShardGroup> others;
  for (const ShardGroup& group : plan_.shards) {
    if (walked.contains(&group)) continue;
    std::erase_if(others.emplace_back(group),
                  [&](const PlannedShard& shard) { return earlier.shards.contains(shard.name); });
  }
  return others;
}

std::vector<BlockStep> BlockWalk::steps_after(const History& earlier) const {
  std::vector<bool> is_finished;
  for (const BlockSpec& block : model_.architecture().blocks) {
    is_finished.push_back(earlier.blocks.contains(std::ssize(is_finished)) &&
                          std::ranges::all_of(shards_of(block), [&](const PlannedShard& shard) {
                            return earlier.shards.contains(shard.name);
                          }));
  }
  std::vector<BlockStep> steps =
      plan_steps(is_finished, plan_.samples && plan_.method.needs_calibration(),
                 earlier.snapshot ? std::optional(earlier.snapshot->block) : std::nullopt);
  if (std::ranges::any_of(steps, &BlockStep::is_replay) &&
      !CommittedBlock::is_exact(model_, plan_.method, std::bind_front(&Plan::layout_of, &plan_))) {
    log_.info(
        "the files round this job's weights, so finished blocks are compressed, not replayed");
    for (BlockStep& step : steps) step.is_replay = false;
  }
  return steps;
}

RankWork BlockWalk::run(const HostContext& context, Journal& journal, PhaseClock& clock) {
  const std::vector<ShardGroup> others = other_shards(journal.earlier());
  const std::optional<Method> rest = streamed_method(model_, plan_.method);
  ShardWriter writer(
      all_, model_, journal.places().temp_folder, worker_.device.memory().has_value(),
      [&](const PlannedShard& shard, const FileRecord& file) { journal.keep(shard, file); });
  records_ = journal.earlier().blocks;
  RankWork work;
  StreamedResult streamed;
  try {
    clock.enter(Phase::kWrite);
    // What needs no computing goes first, so that a fault in it shows at once.
    for (std::size_t i = 0; !rest && i < others.size(); ++i) {
      writer.begin(others[i]);
      writer.commit();
    }
    writer.finish();
    if (rest) {
      clock.enter(Phase::kRound);
      streamed = stream_missing(context, worker_.device, plan_.as_streamed(model_, *rest, others),
                                journal);
    }
    worker_.device.shed_idle_memory();
    take_steps({journal, writer, clock}, work);
    writer.finish();
    work.times = clock.finish();
  } catch (const AgreedError&) {
    writer.abandon();
    all_.together([] {});
    throw;
  }
  merge_kept_files(worker_, model_, plan_, journal.places().output);
  work.files = writer.records();
  work.files.merge(streamed.files);
  all_.together([&] { add_outcomes(work); });
  for (LayerOutcome outcome : streamed.outcomes) {
    const Quantization* quantization = plan_.method.quantization_of(outcome.spec->module);
    if (quantization != nullptr && quantization->needs().statistics &&
        !plan_.method.ends.contains(outcome.spec->module))
      outcome.fallback = Fallback::kRoundedToNearest;
    work.outcomes.push_back(outcome);
  }
  work.spilled_bytes = pools_.samples.host.peak() + pools_.experts.host.peak();
  work.scratch_bytes = pools_.samples.disk.peak() + pools_.experts.disk.peak();
  if (worker_.device.memory()) work.spilled_bytes += work.scratch_bytes;
  return work;
}

void BlockWalk::take_steps(const Tools& tools, RankWork& work) {
  const std::vector<BlockStep> steps = steps_after(tools.journal.earlier());
  if (steps.empty()) return;
  const Architecture& architecture = model_.architecture();
  std::vector<const BlockSpec*> specs;
  specs.reserve(steps.size());
  for (const BlockStep& step : steps) specs.push_back(&architecture.blocks[step.block]);
  BlockReader reader(worker_, model_, specs);
  if (plan_.samples) {  // The first block is read while they are embedded.
    tools.clock.enter(Phase::kEmbed);
    all_.together([&] { reader.read_ahead(); });
  }
  BlockCompressor compressor({.worker = worker_,
                              .model = model_,
                              .method = plan_.method,
                              .clock = tools.clock,
                              .log = log_,
                              .tokens = count_distinct_tokens(plan_, architecture)},
                             {batches_, plan_.statistics.get(), !steps.front().restores}, pools_);
  Snapshots snapshots(worker_, tools.journal, compressor.carried(),
                      Sharding(worker_, architecture).residual().of(worker_.cluster.rank()),
                      spare_bytes_, log_);
  const auto progress = std::make_shared<Progress>(log_, std::ssize(steps));
  tools.clock.watch([watched = std::weak_ptr(progress)](std::string_view phase) {
    if (const auto alive = watched.lock()) alive->phase_begins(phase);
  });

  for (const BlockStep& step : steps) {
    const std::string name = fmt::format("block {}/{}", step.block + 1, architecture.blocks.size());
    progress->step_begins(name);
    tools.clock.enter(Phase::kRead);
    if (step.restores) {
      log_.info("taking up the saved activations before " + name);
      snapshots.restore();
    }
    if (step.is_replay) {
      replay_block(compressor, reader.next(), tools.journal);
      ++work.replayed_blocks;
    } else {
      records_[step.block] = compress_block(compressor, reader.next(), tools);
    }
    progress->step_done(step.is_replay ? "replayed " + name : name);
    if (&step == &steps.back()) break;

    const bool is_stopping = all_.max({stop_is_asked() ? 1 : 0}).front() != 0;
    const bool saves =
        architecture.can_start_at(step.block + 1) && snapshots.is_due(step.block + 1, is_stopping);
    // A snapshot replaces the last one, and is of use only once the blocks before it are committed.
    if (saves || is_stopping) tools.writer.finish();
    if (saves) snapshots.save(step.block + 1);
    if (is_stopping) all_.together(stop_now);
  }
  work.snapshots = snapshots.count();
  work.journal_seconds = snapshots.seconds();
}

void BlockWalk::replay_block(BlockCompressor& compressor, Block block,
                             const Journal& journal) const {
  const CommittedBlock committed = all_.agreed([&] {
    Checkpoint files = Checkpoint::in_memory(Json());
    for (const PlannedShard& shard : shards_of(*block.spec))
      CommittedBlock::add_shard(shard, journal.places().shards / shard.name, files);
    return CommittedBlock(std::move(files), plan_.method,
                          std::bind_front(&Plan::layout_of, &plan_));
  });
  compressor.replay(block, committed);
}

BlockRecord BlockWalk::compress_block(BlockCompressor& compressor, Block block,
                                      const Tools& tools) const {
  BlockRecord record{block.spec - model_.architecture().blocks.data()};
  const Index earlier_warnings = std::ssize(log_.warnings());
  const BlockEncoder encoder(worker_, model_, plan_);
  KeptParts kept(all_, plan_.method.keeps, tools.journal.places().temp_folder, record.number);

  // Every group computes the layers outside the experts, and the first delivers them.
  TensorPieces pieces;
  std::mutex mutex;
  BlockSink sink{.layer =
                     [&](const BlockSpec& spec, const CompressedLayer& layer) {
                       TensorPieces own;
                       if (spec.is_expert || worker_.group() == 0) encoder.add(layer, own);
                       const std::scoped_lock lock(mutex);
                       pieces.merge(own);
                     },
                 .pause =
                     [&] {
                       tools.writer.deliver(std::exchange(pieces, {}));
                       kept.flush();
                     }};
  kept.attach(sink);

  tools.writer.begin(shards_of(*block.spec));
  for (const BlockSpec& expert : block.spec->experts())
    sink.writers.push_back(
        tools.writer.writer_of(expert.sites.front().linears.front().module).value_or(0));
  const BlockOutcome outcome = compressor.compress(block, sink);
  encoder.add(block, outcome, pieces);
  tools.clock.enter(Phase::kWrite);
  sink.pause();

  record.parts = kept.commit();
  record.warnings.assign(log_.warnings().begin() + earlier_warnings, log_.warnings().end());
  for (const LayerOutcome& layer : outcome.layers)
    record.layers.emplace_back(layer.spec->module, layer);
  for (const ExpertOutcome& expert : outcome.experts)
    record.experts.emplace_back(expert.spec->name(), expert);
  tools.journal.add(*block.spec, record);
  tools.writer.commit();
  return record;
}

void BlockWalk::add_outcomes(RankWork& work) const {
  std::map<std::string, const LinearSpec*> linears;
  for (const LinearSpec* linear : model_.architecture().linears()) linears[linear->module] = linear;
  std::map<std::string, const BlockSpec*> blocks;
  for (const BlockSpec* block : model_.architecture().blocks_and_experts())
    blocks[block->name()] = block;
  for (const auto& [number, record] : records_) {
    for (const auto& [name, layer] : record.layers)
      work.outcomes.emplace_back(layer).spec = linears.at(name);
    for (const auto& [name, expert] : record.experts)
      work.experts.emplace_back(expert).spec = blocks.at(name);
    for (const std::string& warning : record.warnings) log_.recall_warning(warning);
  }
}

}  // namespace shardpress
