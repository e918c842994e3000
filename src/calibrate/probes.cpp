#include "calibrate/probes.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "device/kernels/kernel.h"
#include "methods/data_free.h"
#include "runtime/dense_pass.h"
#include "runtime/part_sums.h"
#include "runtime/prediction.h"
#include "runtime/walk.h"

namespace shardpress {
namespace {

/// Compares other logits of one batch with the baseline's, which it keeps.
class BaselineLogits {
 public:
  /// Collective. `head` has selected the baseline.
  BaselineLogits(Worker worker, Head& head, const Batch& batch)
      : worker_(worker),
        own_(head.vocabulary().of(worker.cluster.rank())),
        logits_(worker.device, own_.size(), batch.size()),
        unscored_(worker.device, batch.tokens),
        summaries_(summarize(head, true)) {}

  /// Collective. The sum over tokens of the KL of what a head has selected.
  [[nodiscard]] double divergence(Head& head) const {
    const std::vector<LogitSummary> other = summarize(head, false);
    const Index tokens = unscored_.size();
    double sum = 0;
    for (Index token = 0; token < tokens; ++token)
      sum +=
          merge_tiles(other, token, tokens).divergence_from(merge_tiles(summaries_, token, tokens));
    return sum;
  }

 private:
  [[nodiscard]] std::vector<LogitSummary> summarize(Head& head, bool keeps) const {
    const Index tile = head.vocabulary().tile();
    const Index tokens = unscored_.size();
    const Buffer<LogitSummary> tiles(worker_.device, ceil_div(own_.size(), tile) * tokens);
    for_each_piece(own_, head.most_rows(), [&](Range ids) {
      const Matrix logits = head.logits(ids);
      const Matrix kept = logits_.view().row_range(ids.shifted(-own_.begin));
      if (keeps) worker_.device.launch(Convert{logits, kept});
      worker_.device.launch(
          SummarizeLogits{logits, kept, tile, ids.begin, unscored_.data(),
                          tiles.data() + (ids.begin - own_.begin) / tile * tokens});
    });
    return worker_.cluster.concatenate(tiles.download());
  }

  Worker worker_;
  Range own_;
  PaddedMatrix logits_;
  Buffer<TokenId> unscored_;
  std::vector<LogitSummary> summaries_;
};

// One set's own error would drown in the rounding of a GPU's activations, so it is magnified to
// about that of two bits. The ends' errors are large enough, and would saturate.
float reach_of(const SizeSurvey& survey, const std::vector<std::size_t>& sets) {
  const SurveyedSet& first = survey.sets[sets.front()];
  if (first.role != Role::kBody) return 1;
  const double bits = survey.options[first.base.value()].scheme.weights.grid.bits;
  return static_cast<float>(std::max(1.0, std::exp2(bits - 2) / std::sqrt(sets.size())));
}

}  // namespace

std::vector<SizeProbe> plan_probes(const SizeSurvey& survey) {
  constexpr Index kMostProbes = 160;
  const Index shared = ceil_div(std::ssize(survey.sets), kMostProbes);
  std::vector<SizeProbe> probes;
  std::map<std::string, std::size_t> latest;
  for (std::size_t set = 0; set < survey.sets.size(); ++set) {
    if (!survey.sets[set].base) continue;
    const auto [kind, is_new] = latest.try_emplace(without_numbers(survey.sets[set].name));
    if (is_new || std::ssize(probes[kind->second].sets) == shared) {
      kind->second = probes.size();
      probes.emplace_back();
    }
    probes[kind->second].sets.push_back(set);
  }
  for (SizeProbe& probe : probes) probe.reach = reach_of(survey, probe.sets);
  return probes;
}

ProbeWalk::ProbeWalk(Worker worker, const SizeSurvey& survey, const std::vector<SizeProbe>& probes,
                     CalibrationBatches batches, MemoryPools& pools)
    : worker_(worker),
      model_(*survey.model),
      probes_(probes),
      batches_(std::move(batches)),
      pools_(pools),
      executor_(worker.cluster.agreed([&] {
        return BlockExecutor(worker, model_.architecture(), model_.main_blocks(), batches_.all,
                             pools.samples);
      })) {
  for (std::size_t probe = 0; probe < probes.size(); ++probe) {
    for (const std::size_t set : probes[probe].sets) {
      for (const LinearSpec* layer : survey.sets[set].layers)
        probe_by_module_[layer->module] = probe;
    }
  }
  start({}, embed(worker, model_, batches_.all, pools.samples,
                  embedding_as_served(worker.device, model_, survey.method)));
  if (const auto probe = probe_of(module_of(model_.architecture().embedding)))
    start(probe, embed(worker, model_, batches_.all, pools.samples));
}

std::optional<std::size_t> ProbeWalk::probe_of(const std::string& module) const {
  const auto found = probe_by_module_.find(module);
  return found == probe_by_module_.end() ? std::nullopt : std::optional(found->second);
}

void ProbeWalk::start(std::optional<std::size_t> probe, ActivationStore residual) {
  worker_.cluster.together([&] {
    tracks_.push_back(
        {probe, Track(worker_, model_.architecture(), std::move(residual), pools_.samples)});
  });
}

void ProbeWalk::enter(const BlockSpec& block) {
  std::set<std::size_t> starting;
  for (const std::span<const BlockSpec> specs : {std::span(&block, 1), block.experts()}) {
    for (const Site& site : specs.empty() ? std::span<const Site>() : specs.front().sites) {
      for (const LinearSpec& linear : site.linears) {
        if (const auto probe = probe_of(linear.module)) starting.insert(*probe);
      }
    }
  }
  for (const ProbeTrack& each : tracks_) starting.erase(each.probe.value_or(probes_.size()));
  Track& baseline = tracks_.front().track;
  for (const std::size_t probe : starting) {
    start(probe, worker_.cluster.agreed([&] {
      return ActivationStore(worker_.device, batches_.all, baseline.residual.features(),
                             Precision::kFloat32, pools_.samples);
    }));
    tracks_.back().track.assign(baseline);
  }
}

Buffer<float> ProbeWalk::moved_weights(Backend& device, const Linear& linear) const {
  const Index columns = linear.spec->columns;
  Buffer<float> values(device, linear.values.size());
  const Matrix moved = dense_view(values, linear.rows.size(), columns);
  for_each_piece(linear.rows, rows_per_read(columns), [&](Range rows) {
    const std::vector<float> dense = model_.read_weights(*linear.spec, rows);
    device.upload(std::as_bytes(std::span(dense)), moved.at(rows.begin - linear.rows.begin));
  });
  const float reach = probes_[probe_by_module_.at(linear.spec->module)].reach;
  device.launch(Combine{moved, linear.weights(), -1, moved});
  device.launch(Combine{linear.weights(), moved, reach, moved});
  return values;
}

bool ProbeWalk::moves(std::optional<std::size_t> probe, const Linear& linear) const {
  return probe && probe_of(linear.spec->module) == probe;
}

ProbeWalk::Swapped ProbeWalk::move_layers(Backend& device, std::optional<std::size_t> probe,
                                          std::span<std::vector<Linear>> sites) const {
  Swapped swapped;
  for (Linear& linear : sites | std::views::join) {
    if (moves(probe, linear))
      swapped.emplace_back(&linear, std::exchange(linear.values, moved_weights(device, linear)));
  }
  return swapped;
}

void ProbeWalk::restore(Swapped swapped) {
  for (auto& [linear, quantized] : swapped) linear->values = std::move(quantized);
}

void ProbeWalk::walk(Block& block, Stage stage) {
  if (stage == Stage::kAfterExperts && !block.spec->mixture) return;
  for (ProbeTrack& each : tracks_) {
    Walk walk{&executor_, each.track.stores()};
    walk.route = [&] { each.track.route(worker_, executor_, block, batches_); };
    const auto visit = [&](const Site& site, const std::function<void()>& advance) {
      const auto own = std::span(block.linears).subspan(&site - block.spec->sites.data(), 1);
      const auto is_probed = [&](const Linear& linear) { return moves(each.probe, linear); };
      Swapped swapped;
      if (std::ranges::any_of(own.front(), is_probed))
        swapped =
            worker_.cluster.agreed([&] { return move_layers(worker_.device, each.probe, own); });
      advance();
      restore(std::move(swapped));
    };
    walk_block(block, stage == Stage::kBeforeExperts ? walk : walk.after_experts(), visit);
  }
}

std::vector<Flow> ProbeWalk::flows(const BlockSpec& block) {
  std::vector<Flow> all;
  all.reserve(tracks_.size());
  for (ProbeTrack& each : tracks_) all.push_back(Flow::of(each.track, block.mixture.value(), true));
  return all;
}

void ProbeWalk::through_expert(const ExpertJob& job) const {
  const std::size_t first = job.tokens.size() - tracks_.size();
  for (std::size_t i = 0; i < tracks_.size(); ++i) {
    if (job.tokens[first + i]->batches.all.empty()) continue;
    Swapped swapped = move_layers(job.worker.device, tracks_[i].probe, job.expert.linears);
    job.run(model_.architecture(), first + i);
    restore(std::move(swapped));
  }
}

// The blocks' probes are scored by the dense head, and the head's probe is the quantized one.
std::vector<double> ProbeWalk::finish(const Block* head_block) {
  const Linear* quantized = head_block != nullptr ? &head_block->linears.front().front() : nullptr;
  const auto of_head = quantized != nullptr ? probe_of(quantized->spec->module) : std::nullopt;
  std::vector<double> sums(kParts * (probes_.size() + 1));
  Head head(worker_, model_, widest(batches_.all));
  std::optional<Head> other;
  if (of_head) {
    other.emplace(worker_, model_, widest(batches_.all));
    other->set_weights(quantized->weights());
  }
  for (Index number = 0; number < std::ssize(batches_.all); ++number) {
    const Batch& batch = batches_.all[number];
    double* own = &sums[batch.part * (probes_.size() + 1)];
    own[probes_.size()] += real(batch.size());
    ActivationStore& baseline = tracks_.front().track.residual;
    head.select(baseline.read(number));
    const BaselineLogits expected(worker_, head, batch);
    for (ProbeTrack& each : tracks_ | std::views::drop(1)) {
      head.select(each.track.residual.read(number));
      own[each.probe.value()] += expected.divergence(head);
    }
    if (!of_head || !other) continue;
    other->select(baseline.read(number));
    own[*of_head] += expected.divergence(*other);
  }
  std::vector<double> means =
      add_parts(worker_, std::move(sums), [](double& total, double part) { total += part; });
  const double tokens = means.back();
  means.pop_back();
  for (double& mean : means) mean /= tokens;
  return means;
}

PassCost ProbeWalk::cost(const Load& load, const SizeSurvey& survey, Index probes, WaveShape wave) {
  const StoredModel& model = *survey.model;
  const Index tracks = probes + 1;
  MemoryEstimate memory = running_memory(load, model, wave, tracks);
  const StoreBytes each = Track::store_bytes(load);
  memory.samples += {tracks * each.whole, tracks * each.slots};
  memory.host += tracks * Track::routing_bytes(load) + 2 * SummaryBytes(load).host;
  const Index ids = load.own(load.sharding.vocabulary());
  memory.working = std::max(
      memory.working, 2 * Head::bytes(load, model) + load.floats(ids) + SummaryBytes(load).device);
  // On average, a probe starts halfway.
  Cost work = running_work(load, wave).repeated(real(tracks) / 2);
  (work += reading_work(load, model))
      .add(Phase::kForward, Unit::kGemmFlops, 2 * load.values(tracks * ids * load.model.hidden));
  return {memory, work};
}

}  // namespace shardpress
