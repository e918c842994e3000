#include "calibrate/size_survey.h"

#include <fmt/format.h>

#include <algorithm>
#include <bit>
#include <cmath>

#include "calibrate/block_compressor.h"
#include "calibrate/probes.h"
#include "calibrate/walk_cost.h"
#include "cluster/stop.h"
#include "methods/size/trials.h"
#include "runtime/block_reader.h"
#include "runtime/packing.h"

namespace shardpress {
namespace {

constexpr Index kWindowTokens = 128;
constexpr Index kWindowsInBatch = 2;

/// Enough for Hessians that give errors of the job's own shape.
Index tokens_to_calibrate(const Architecture& model) {
  constexpr Index kLeast = 8192;
  constexpr Index kPerInput = 4;
  Index tokens = kLeast;
  for (const BlockSpec& block : model.blocks)
    tokens = std::max(tokens, kPerInput * block.widest_input());
  if (const MixtureSpec* mixture = model.mixture()) {
    tokens = std::max(tokens, kPerInput * mixture->experts.front().widest_input() *
                                  std::ssize(mixture->experts) / mixture->rule.top_k);
  }
  return tokens;
}

/// The layers that trials take. A few experts stand for their mixture.
std::span<const LinearSpec* const> tried_layers(const SurveyedSet& set) {
  constexpr std::size_t kMostLayers = 12;
  return std::span(set.layers).first(std::min(set.layers.size(), kMostLayers));
}

/// Collects the errors of each option over those of the base, as trials on any rank find them.
class ErrorRatios {
 public:
  explicit ErrorRatios(const SizeSurvey& survey) : survey_(survey) {
    for (const SurveyedSet& set : survey.sets) {
      for (const LinearSpec* layer : tried_layers(set))
        places_.emplace(layer->module, places_.size() * survey.options.size());
    }
    errors_.resize(places_.size() * survey.options.size());
  }

  /// Collective among the context's ranks. Several tasks may be in it at once.
  void add(const CompressContext& context, const LinearSpec& layer,
           const std::vector<FeatureStatistic>& inputs, const CholeskyFactor* factor) {
    const auto place = places_.find(layer.module);
    if (place == places_.end()) return;
    const std::vector<double> errors =
        try_quantizations(context, layer, survey_.options, inputs, factor);
    std::ranges::transform(errors, errors_.begin() + place->second,
                           [](double error) { return std::bit_cast<Index>(error); });
  }

  void add(LayerSet& set) {
    for (CompressedLayer& layer : set.layers) {
      const Quantization* own = layer.method.quantization;
      if (own == nullptr || !places_.contains(layer.module())) continue;
      add(set.context, *layer.linear->spec, set.inputs.features,
          own->gptq ? set.factor_for(layer, own->solver_options(), Fallback::kRoundedToNearest)
                    : nullptr);
    }
  }

  /// Collective. Ranks have the same bits or zeros, so the largest are everyone's.
  void share(const Cluster& all) { errors_ = all.max(errors_); }

  [[nodiscard]] double of(const SurveyedSet& set, std::size_t option) const {
    double sum = 0;
    double rows = 0;
    for (const LinearSpec* layer : tried_layers(set)) {
      const auto error = [&](std::size_t which) {
        return std::bit_cast<double>(errors_[places_.at(layer->module) + which]);
      };
      if (error(set.base.value()) <= 0) continue;
      sum += real(layer->rows) * error(option) / error(set.base.value());
      rows += real(layer->rows);
    }
    return rows > 0 ? sum / rows : 1;
  }

 private:
  const SizeSurvey& survey_;
  std::map<std::string, Index> places_;
  /// The bits of [layers, options].
  std::vector<Index> errors_;
};

// Collective. Quantizes the model block by block, with the probes close behind.
std::vector<double> walk_probes(const CompressContext& context, const SizeSurvey& survey,
                                const SurveySamples& samples, const std::vector<SizeProbe>& probes,
                                ErrorRatios& ratios, MemoryPools& pools, Log& log) {
  const Worker worker = context.worker;
  const CalibrationBatches batches = samples.calibration.share(worker.group(), worker.groups());
  BlockCompressor compressor(context, {batches}, pools);
  ProbeWalk probing(worker, survey, probes, samples.probe.share(worker.group(), worker.groups()),
                    pools);
  const std::vector<BlockSpec>& blocks = context.model.architecture().blocks;
  const std::span main = context.model.main_blocks();
  std::vector<const BlockSpec*> specs;
  for (const BlockSpec& block : blocks) {
    if (specs.size() < main.size() || block.is_head) specs.push_back(&block);
  }
  BlockReader reader(worker, context.model, specs);
  Progress progress(log, std::ssize(specs));
  BlockSink sink{.layer = [](const BlockSpec& /*block*/, const CompressedLayer& /*layer*/) {}};
  sink.observed = [&](LayerSet& set) { ratios.add(set); };
  sink.expert_done = [&](const ExpertJob& job) { probing.through_expert(job); };
  for (const BlockSpec* spec : specs) {
    worker.cluster.together([] { stop_if_asked(); });
    Block block = reader.next();
    if (spec->is_head) {
      compressor.compress(block, sink);
      return probing.finish(&block);
    }
    probing.enter(*spec);
    sink.before_experts = [&] {
      probing.walk(block, Stage::kBeforeExperts);
      return probing.flows(*spec);
    };
    compressor.compress(block, sink);
    probing.walk(block, spec->mixture ? Stage::kAfterExperts : Stage::kBeforeExperts);
    progress.step_done(fmt::format("surveyed block {}/{}", spec - blocks.data() + 1, main.size()));
  }
  return probing.finish(nullptr);
}

}  // namespace

Index SurveyedSet::weights() const {
  Index count = 0;
  for (const LinearSpec* layer : layers) count += layer->rows * layer->columns;
  return count;
}

SurveySamples::SurveySamples(const SizeSurvey& survey, std::span<const Sample> rows, Index count,
                             Index length, Index batch_tokens) {
  constexpr Index kTokensPerProbeToken = 32;
  const Index size = rows.empty() ? count : std::ssize(rows);
  const auto length_of = [&](Index i) { return rows.empty() ? length : std::ssize(rows[i]); };
  Index tokens = 0;
  for (Index i = 0; i < size; ++i) tokens += length_of(i);

  // The probes' windows begin samples that are spread over all, and no fit sees those if it can
  // spare them.
  const Index wanted = std::clamp<Index>(tokens / kTokensPerProbeToken / kWindowTokens,
                                         kWindowsInBatch, kParts * kWindowsInBatch);
  const Index windows = std::min(size, wanted);
  const Index parts = ceil_div(windows, kWindowsInBatch);
  std::vector<Index> others;
  for (Index i = 0, window = 0; i < size; ++i) {
    const bool is_probed = is_among_spread(i, size, windows);
    if (!is_probed || size < 4 * windows) others.push_back(i);
    if (!is_probed) continue;
    const Index own = std::min(length_of(i), kWindowTokens);
    place_sample(own, static_cast<int>(window++ / kWindowsInBatch * kParts / parts),
                 kWindowsInBatch * kWindowTokens, probe.all);
    if (!rows.empty())
      std::copy_n(rows[i].begin(), own, std::back_inserter(probe.all.back().tokens));
  }
  probe.fitted_count = std::ssize(probe.all);

  const Index taken =
      std::min(std::ssize(others),
               ceil_div(size * tokens_to_calibrate(survey.model->architecture()), tokens));
  if (rows.empty()) {
    calibration = lay_out_samples(taken, length_of, 0, batch_tokens);
    return;
  }
  std::vector<Sample> chosen;
  for (Index i = 0; i < std::ssize(others); ++i) {
    if (is_among_spread(i, std::ssize(others), taken)) chosen.push_back(rows[others[i]]);
  }
  calibration = hold_out(chosen, 0, batch_tokens);
}

SetCosts run_size_survey(Worker worker, const SizeSurvey& survey, const SurveySamples& samples,
                         MemoryPools& pools, Log& log) {
  // What falls back here does not in the job itself, or is reported there.
  Log silent(false);
  PhaseClock stopped(worker.device, false);
  const CompressContext context{.worker = worker,
                                .model = *survey.model,
                                .method = survey.method,
                                .clock = stopped,
                                .log = silent,
                                .tokens = count_tokens(samples.calibration.all)};
  const std::vector<SizeProbe> probes = plan_probes(survey);
  ErrorRatios ratios(survey);
  for (const SurveyedSet& set : survey.sets) {
    if (set.role != Role::kEmbedding || !set.base) continue;
    const LinearSpec& table = *set.layers.front();
    ratios.add(context, table, std::vector(table.columns, FeatureStatistic{1, 1}), nullptr);
  }
  const std::vector<double> divergences =
      walk_probes(context, survey, samples, probes, ratios, pools, log);
  ratios.share(worker.cluster.whole());

  SetCosts costs(survey.sets.size());
  worker.cluster.together([&] {
    for (std::size_t i = 0; i < probes.size(); ++i) {
      const auto& [sets, reach] = probes[i];
      if (!std::isfinite(divergences[i])) {
        throw RunError(survey.model->checkpoint().folder(), "its activations overflow float32",
                       "check that the weights are those of a trained model");
      }
      // Rounding can make a tiny KL negative, and more bits must never seem to be of no use.
      constexpr double kLeastKl = 1e-9;
      const double own =
          std::max(divergences[i], kLeastKl) / reach / reach / real(std::ssize(sets));
      for (const std::size_t set : sets) {
        for (std::size_t option = 0; option < survey.options.size(); ++option)
          costs[set].push_back(own * ratios.of(survey.sets[set], option));
      }
    }
  });
  return costs;
}

PassCost size_survey_cost(const RankPosition& position, const SizeSurvey& survey,
                          const SurveySamples& samples, WaveShape wave) {
  const Architecture& model = survey.model->architecture();
  const Load load(position, model, samples.probe);
  PassCost total = walk_cost({*survey.model, survey.method, samples.calibration,
                              [](const LinearSpec& /*linear*/) { return Index{0}; }},
                             position, wave);
  const PassCost probing = ProbeWalk::cost(load, survey, std::ssize(plan_probes(survey)), wave);
  Cost trials;
  for (const SurveyedSet& set : survey.sets) {
    for (const LinearSpec* layer : tried_layers(set))
      trials += trials_cost(load, *layer, survey.options).repeated(1.0 / position.ranks);
  }
  total.memory += probing.memory;
  total.memory +=
      {.working = wave.lanes * trials.peak(), .beside_wave = wave.lanes * trials.peak()};
  (total.work += probing.work) += trials;
  return total;
}

}  // namespace shardpress
