#include "job/block_walk.h"

#include <fmt/core.h>

#include <iterator>
#include <mutex>
#include <set>
#include <utility>
#include "base/strings.h"
#include "compress/survey.h"
#include "forward/block_reader.h"
#include "job/kept_files.h"
#include "job/unwalked_layers.h"

namespace shardpress {

BlockWalk::BlockWalk(Worker worker, const Job& job, const StoredModel& model, const Plan& plan,
                     const CalibrationBatches& batches, Rooms rooms, Log& log)
    : worker_(worker),
      all_(worker.cluster.whole()),
      job_(job),
      model_(model),
      plan_(plan),
      log_(log),
      batches_(batches.share(worker.group(), worker.groups())),
      rooms_(std::move(rooms)) {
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

Method BlockWalk::allocate() {
  Method method = plan_.method;
  Survey survey;
  if (std::ranges::any_of(method.prunings(), &Pruning::needs_survey)) {
    survey = plan_.statistics ? survey_model(worker_.cluster, model_, *plan_.statistics)
                              : survey_model(worker_, model_, batches_, rooms_, log_);
  }
  allocate_sparsity(all_, model_, survey, method, log_);
  return method;
}

const ShardGroup& BlockWalk::shards_of(const BlockSpec& block) const {
  const std::vector<std::string>& prefixes = model_.inventory().blocks;
  return plan_.shards.at(std::ranges::find(prefixes, block.prefix) - prefixes.begin() + 1);
}

std::vector<ShardGroup> BlockWalk::other_shards() const {
  std::set<const ShardGroup*> walked;
  for (const BlockSpec& block : model_.architecture().blocks) walked.insert(&shards_of(block));
  std::vector<ShardGroup> others;
  for (const ShardGroup& group : plan_.shards) {
    if (!walked.contains(&group)) others.push_back(group);
  }
  return others;
}

RankWork BlockWalk::run(const Crew& crew, const Path& folder) {
  const std::vector<ShardGroup> others = other_shards();
  const bool streams = streamed_method(model_, plan_.method).has_value();
  ShardWriter writer(all_, model_, folder, worker_.device.memory().has_value());
  RankWork work;
  StreamedResult streamed;
  try {
    // What needs no computing goes first, so that a fault in it shows at once.
    for (std::size_t i = 0; !streams && i < others.size(); ++i) {
      writer.begin(others[i]);
      writer.commit();
    }
    writer.finish();
    PhaseClock clock(worker_.device);
    clock.enter(Phase::kPrune);
    const Method method = allocate();
    if (streams) {
      clock.enter(Phase::kRound);
      const Method rest = streamed_method(model_, method).value();
      streamed =
          stream_shards(crew, worker_.device, plan_.as_streamed(model_, rest, others), folder);
    }
    worker_.device.shed_idle_memory();
    compress_blocks(method, clock, writer, work);
  } catch (const AgreedError&) {
    writer.abandon();
    all_.together([] {});
    throw;
  }
  work.files = writer.records();
  work.files.merge(streamed.files);
  for (LayerOutcome outcome : streamed.outcomes) {
    const Quantization* quantization = plan_.method.quantization_of(outcome.spec->module);
    if (quantization != nullptr && quantization->needs_input_statistics())
      outcome.fallback = Fallback::kRoundedToNearest;
    work.outcomes.push_back(outcome);
  }
  work.spilled_bytes = rooms_.samples.host.peak() + rooms_.experts.host.peak();
  work.scratch_bytes = rooms_.samples.disk.peak() + rooms_.experts.disk.peak();
  if (worker_.device.memory()) work.spilled_bytes += work.scratch_bytes;
  return work;
}

void BlockWalk::compress_blocks(const Method& method, PhaseClock& clock, ShardWriter& writer,
                                RankWork& work) {
  KeptFiles kept(worker_, job_, model_, plan_);
  BlockCompressor compressor({worker_, model_, method, clock, log_},
                             {batches_, plan_.statistics.get()}, rooms_);

  // Every group computes the layers outside the experts, and the first delivers them.
  TensorPieces pieces;
  std::mutex mutex;
  BlockSink sink{.layer =
                     [&](const BlockSpec& block, const CompressedLayer& layer) {
                       TensorPieces own;
                       if (block.is_expert() || worker_.group() == 0) encode(layer, own);
                       const std::scoped_lock lock(mutex);
                       pieces.merge(own);
                     },
                 .pause =
                     [&] {
                       writer.deliver(std::exchange(pieces, {}));
                       kept.flush();
                     }};
  kept.attach(sink);

  BlockReader reader(worker_, model_);
  const Index blocks = std::ssize(model_.architecture().blocks);
  Progress progress(log_, blocks);
  for (Index index = 0; index < blocks; ++index) {
    clock.enter(Phase::kRead);
    Block block = reader.next();
    writer.begin(shards_of(*block.spec));
    const BlockOutcome outcome = compressor.compress(block, sink);
    if (method.smoothing && worker_.group() == 0) encode_smoothed_vectors(block, pieces);
    if (outcome.cache_scales && all_.is_root()) encode(*block.spec, *outcome.cache_scales, pieces);
    clock.enter(Phase::kWrite);
    sink.pause();
    writer.commit();
    std::ranges::copy(outcome.layers, std::back_inserter(work.outcomes));
    std::ranges::copy(outcome.experts, std::back_inserter(work.experts));
    progress.step_done(fmt::format("block {}/{}", index + 1, blocks));
  }
  writer.finish();
  kept.commit();
  work.times = clock.finish();
}

void BlockWalk::encode(const CompressedLayer& layer, TensorPieces& pieces) const {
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

void BlockWalk::encode_smoothed_vectors(const Block& block, TensorPieces& pieces) const {
  for (const auto& [name, values] : smoothed_values(block, worker_.cluster.is_root())) {
    pieces.emplace(name, store_floats(worker_.device, values, vector_type(model_, name)));
  }
}

void BlockWalk::encode(const BlockSpec& block, CacheScales scales, TensorPieces& pieces) const {
  pieces.emplace(key_scale_name(block), narrow(std::array{scales.keys}, plan_.method.type));
  pieces.emplace(value_scale_name(block), narrow(std::array{scales.values}, plan_.method.type));
}

}  // namespace shardpress
