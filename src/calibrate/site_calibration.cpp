#include "calibrate/site_calibration.h"

#include <cmath>
#include <ranges>
#include <utility>

#include "calibrate/survey.h"
#include "cluster/stop.h"
#include "models/tensor_names.h"
#include "runtime/input_quantizer.h"

namespace shardpress {
namespace {

// A run that is asked to stop has this long to finish its block, and then gives that up.
constexpr double kSecondsToFinishBlock = 30;

/// The layers of one site that the method changes, in sets that serving engines fuse and that share
/// a quantization.
using FusedSets = std::vector<std::vector<CompressedLayer>>;

LayerMethod method_at(const Method& method, const Site& site, const LinearSpec& linear) {
  LayerMethod own = method.of(linear.module);
  // The runs of a block-diagonal layer share a Hessian, which gives none its least squares.
  if (site.groups > 1) own.correction.reset();
  return own;
}

FusedSets select_layers(const SiteCalibration& job, const Site& site) {
  FusedSets sets;
  for (const Linear& linear : job.block.linears_of(site)) {
    const std::string& module = linear.spec->module;
    const LayerMethod method = method_at(job.context.method, site, *linear.spec);
    if (!method.changes()) continue;
    LayerOutcome outcome{linear.spec};
    if (const auto factors = job.smoothed.find(&site); factors != job.smoothed.end()) {
      outcome.smoothing = factors->second.exponent;
      outcome.declined.set(kSmoothing, factors->second.declined);
    }
    if (sets.empty() || fused_name(sets.back().front().module()) != fused_name(module) ||
        sets.back().front().method.quantization != method.quantization)
      sets.emplace_back();
    sets.back().push_back({&linear, method, outcome});
  }
  return sets;
}

bool corrects(const FusedSets& sets) {
  return std::ranges::any_of(sets | std::views::join, [](const CompressedLayer& layer) {
    return layer.method.correction.has_value();
  });
}

/// Null unless calibration quantizes the layer's input.
const InputFormat* served_inputs(const Method& method, const LinearSpec& linear) {
  const Quantization* quantization = method.quantization_of(linear.module);
  const bool is_quantized =
      method.quantizes_activations && quantization != nullptr && quantization->scheme.inputs;
  return is_quantized ? &*quantization->scheme.inputs : nullptr;
}

/// How an engine will quantize the input of each of a site's layers.
struct ServedInputs {
  /// Collective. A stored scale takes a pass of its own, for the largest input.
  ServedInputs(const SiteCalibration& job, const Site& site) {
    const Method& method = job.context.method;
    std::optional<float> largest;
    std::vector<const InputFormat*> solved;
    for (const LinearSpec& linear : site.linears) {
      const InputFormat* format = served_inputs(method, linear);
      if (method.needs(linear.module).statistics) solved.push_back(format);
      of_layers.emplace_back();
      if (format == nullptr) continue;
      if (format->has_stored_scale() && !largest) {
        job.context.clock.enter(Phase::kStatistics);
        largest = largest_of(
            job.walk.executor
                ->observe(job.block, site, job.walk.track, job.calibration.batches.fitted(), false)
                .features);
      }
      of_layers.back() = format->quantizer(format->stored_scale(largest.value_or(1), method.type));
      if (solved.size() == 1 && solved.front() == format) shared = of_layers.back();
    }
    const auto is_alike = [&](const InputFormat* each) {
      return each != nullptr && *each == *solved.front();
    };
    if (site.groups > 1 || !std::ranges::all_of(solved, is_alike)) shared.reset();
  }

  std::vector<std::optional<ActivationQuantizer>> of_layers;
  /// The one for the site's Hessian, if all layers that use statistics agree on it.
  std::optional<ActivationQuantizer> shared;
};

/// Runs the reference model's site, and takes the correction's sums on the same sweep.
Driver correcting_sweep(const SiteCalibration& job, const Site& site, FusedSets& sets) {
  const Batches batches = job.calibration.batches.all;
  std::vector<CorrectionSums*> sums;
  for (CompressedLayer& layer : sets | std::views::join) {
    if (layer.method.correction)
      sums.push_back(&layer.correction.emplace(job.context.worker, *layer.linear, batches));
  }
  return [&job, &site, batches, sums](const std::function<Operand(Index)>& observe) {
    job.reference->advance(job.block, site, job.walk.track, [&](Index batch) {
      const Operand input = observe(batch);
      for (CorrectionSums* each : sums)
        each->add(*job.reference, batch, batches[batch].part, input);
    });
  };
}

/// Empty if the site needs no statistics.
InputStatistics observe_site(const SiteCalibration& job, const Site& site,
                             const ServedInputs& served, FusedSets& sets) {
  const CompressContext& context = job.context;
  const Needs needs = needs_of(context.method, site);
  if (!needs.statistics) return {};
  context.clock.enter(Phase::kStatistics);
  if (job.walk.executor == nullptr)
    return job.calibration.saved->read(context.worker, site, needs.hessian);
  InputStatistics inputs = job.walk.executor->observe(
      job.block, site, job.walk.track, job.calibration.batches.fitted(), needs.hessian,
      corrects(sets) ? correcting_sweep(job, site, sets) : Driver(), served.shared);
  check_activations(context.worker, context.model, inputs.features,
                    "inputs of " + site.linears.front().module);
  return inputs;
}

std::vector<WeightCounts> count_layers(Worker worker, const std::vector<CompressedLayer>& layers) {
  std::vector<Matrix> matrices;
  matrices.reserve(layers.size());
  for (const CompressedLayer& layer : layers) matrices.push_back(layer.linear->weights());
  return count_weights(worker, matrices);
}

void compress_set(const SiteCalibration& job, const Site& site, const ServedInputs& served,
                  const InputStatistics& inputs, std::vector<CompressedLayer>& layers) {
  const Worker worker = job.context.worker;
  const auto is_solved = [](const CompressedLayer& layer) {
    return layer.method.needs().hessian && layer.method.pruning == nullptr;
  };
  if (std::ranges::any_of(layers, is_solved)) {
    const std::vector<WeightCounts> counts = count_layers(worker, layers);
    for (std::size_t i = 0; i < layers.size(); ++i)
      layers[i].outcome.zeros_at_risk = is_solved(layers[i]) ? counts[i].zeros : 0;
  }
  const CalibrationBatches& batches = job.calibration.batches;
  const auto visit_held_out = [&](const InputVisit& visit) {
    BlockExecutor& executor = *job.walk.executor;
    const InputQuantizer as_served(worker, served.shared, site.columns(), widest(batches.all));
    executor.for_each_input(job.block, Input::of(executor.sharding(), *job.block.spec, site),
                            job.walk.track, batches.held_out(),
                            [&](Index batch, Operand input) { visit(batch, as_served(input)); });
  };
  const HeldOut held_out(worker, visit_held_out, batches.all,
                         layers.front().method.correction ? job.reference : nullptr);
  LayerSet set(job.context, inputs, batches.any_held_out ? &held_out : nullptr, layers);
  if (job.sink.pruned)
    set.on_pruned = [&](const Linear& linear) { job.sink.pruned(worker, *job.block.spec, linear); };
  if (job.sink.observed) job.sink.observed(set);
  set.compress();
}

/// What quantizing activations adds to one pass over a site's input, which holds a copy of it.
Cost quantizing_cost(const Load& load, const Site& site, Index layers) {
  constexpr double kQuantizing = 12;
  const Index features = site.groups * site.columns();
  return Cost{.held = layers > 0 ? load.operands(features) : 0}
      .add(Phase::kForward, Unit::kValues, kQuantizing * load.values(layers * features))
      .add(Phase::kForward, Unit::kKernels, real(layers * load.batch_count));
}

/// The cost of a compressed site's `advance`, and of the pass that finds its inputs' stored scale.
Cost served_cost(const Load& load, const Method& method, const BlockSpec& block, const Site& site,
                 Index quantized, double advances) {
  Cost cost = quantizing_cost(load, site, block.is_head ? 0 : quantized)
                  .then(BlockExecutor::advance_cost(load, block, site))
                  .keeping(0);
  const bool runs_twice = method.quantizes_activations && method.fp8_kv_cache &&
                          std::holds_alternative<AttentionOp>(site.then);
  cost = cost.repeated(advances + (runs_twice ? 1 : 0));
  const bool is_static = std::ranges::any_of(site.linears, [&](const LinearSpec& linear) {
    const InputFormat* format = served_inputs(method, linear);
    return format != nullptr && format->has_stored_scale();
  });
  return is_static ? cost += BlockExecutor::observe_cost(load, block, site, false) : cost;
}

void deliver(SiteCalibration& job, std::vector<CompressedLayer> layers) {
  const std::vector<WeightCounts> counts = count_layers(job.context.worker, layers);
  for (std::size_t i = 0; i < layers.size(); ++i) {
    CompressedLayer& layer = layers[i];
    check_fits_type(job.context, counts[i].non_finite == 0 && std::isfinite(layer.input_scale),
                    layer.module());
    layer.outcome.zeros = counts[i].zeros;
    job.context.clock.enter(Phase::kWrite);
    job.sink.layer(*job.block.spec, layer);
    job.outcomes.push_back(layer.outcome);
  }
}

}  // namespace

Needs needs_of(const Method& method, const Site& site) {
  Needs needs;
  for (const LinearSpec& linear : site.linears) needs |= method.needs(linear.module);
  return needs;
}

std::vector<LayerOutcome> SiteCalibration::run() && {
  walk_block(block, walk, std::bind_front(&SiteCalibration::calibrate, this));
  return std::move(outcomes);
}

// A replay takes the samples the same way, and so ends with the same bits.
void SiteCalibration::calibrate(const Site& site, const std::function<void()>& advance) {
  const Worker worker = context.worker;
  worker.cluster.together([] { stop_if_asked(kSecondsToFinishBlock); });
  const auto advance_if = [&](bool is_time) {
    if (!is_time || walk.executor == nullptr) return;
    context.clock.enter(Phase::kForward);
    advance();
  };
  const bool runs_compressed = context.method.inputs == Inputs::kCompressed;
  FusedSets sets = select_layers(*this, site);
  const ServedInputs served(*this, site);
  if (reference != nullptr && (calibration.committed != nullptr || !corrects(sets))) {
    context.clock.enter(Phase::kForward);
    reference->advance(block, site);
  }
  if (calibration.committed != nullptr) {
    advance_if(!runs_compressed);
    worker.cluster.together([&] {
      for (const CompressedLayer& layer : sets | std::views::join)
        calibration.committed->load(worker.device, *layer.linear);
    });
  } else {
    const InputStatistics inputs = observe_site(*this, site, served, sets);
    if (sink.statistics != nullptr) sink.statistics->write(worker, *block.spec, site, inputs);
    advance_if(!runs_compressed);
    for (std::vector<CompressedLayer>& layers : sets) {
      compress_set(*this, site, served, inputs, layers);
      deliver(*this, std::move(layers));
    }
  }
  // The reference model has passed by now, and never sees a quantizer.
  std::vector<Linear>& linears = block.linears.at(&site - block.spec->sites.data());
  for (std::size_t i = 0; i < linears.size(); ++i) linears[i].input_quantizer = served.of_layers[i];
  advance_if(runs_compressed);
  if (!quantize_cache || !std::holds_alternative<AttentionOp>(site.then)) return;
  quantize_cache();
  advance_if(true);
}

std::vector<LayerShape> changed_layers(const Load& load, const Method& method,
                                       const BlockSpec& block, const Site& site) {
  const Needs needs = needs_of(method, site);
  const std::vector<Partition> partitions = load.sharding.linears(block, site);
  std::vector<LayerShape> layers;
  for (std::size_t i = 0; i < partitions.size(); ++i) {
    const LayerMethod own = method_at(method, site, site.linears[i]);
    if (!own.changes()) continue;
    layers.push_back({load, site.linears[i], own, load.own(partitions[i]), partitions[i].tile(),
                      needs.statistics, needs.hessian});
  }
  return layers;
}

Index count_checks(std::span<const LayerShape> layers) {
  Index checks = 0;
  for (const LayerShape& layer : layers) {
    for (const Step* step : steps()) checks += step->needs(layer.method).held_out ? 1 : 0;
  }
  return checks;
}

Cost site_cost(const Load& load, const Method& method, const BlockSpec& block, const Site& site,
               const std::function<Index(const LinearSpec&)>& stored_bytes, double advances) {
  const std::vector<LayerShape> layers = changed_layers(load, method, block, site);
  const Needs needs = needs_of(method, site);
  const bool has_samples = !load.batches.all.empty();
  const bool runs_compressed = method.inputs == Inputs::kCompressed;
  const Cost advance = has_samples ? BlockExecutor::advance_cost(load, block, site) : Cost();

  Cost cost;
  Index results = 0;
  bool solves = false;
  for (const LayerShape& layer : layers) {
    if (layer.method.correction) cost.then(CorrectionSums::add_cost(layer, block.is_expert));
    results += layer.rows * ceil_div(stored_bytes(layer.spec), layer.spec.rows);
    solves = solves || layer.method.needs().hessian;
  }
  const Index sums = cost.held;
  const Index quantized = std::ranges::count_if(site.linears, [&](const LinearSpec& linear) {
    return served_inputs(method, linear) != nullptr;
  });
  const Cost quantizing = quantizing_cost(load, site, std::min<Index>(quantized, 1));
  Cost sweep;
  if (std::ranges::any_of(
          layers, [](const LayerShape& each) { return each.method.correction.has_value(); })) {
    sweep = ReferenceModel::goal_cost(load, block, site).then(advance.in(Phase::kStatistics));
  } else if (method.correction) {
    cost.then(advance);
  }
  const Index hessian = needs.hessian ? padded_bytes(site.columns(), site.columns()) : 0;
  if (needs.statistics) {
    const Cost observing =
        has_samples ? BlockExecutor::observe_cost(load, block, site, needs.hessian, sweep)
                    : Cost{.held = hessian};
    cost.then(Cost(needs.hessian ? quantizing : Cost()).then(observing).keeping(observing.held));
  }
  if (!runs_compressed) cost.then(advance.repeated(advances));
  if (solves) {
    const Index panel_rows = block.is_expert ? 0 : load.sharding.tile_sizes().panel_rows;
    const Cost factor = CholeskyFactor::cost(load, site.columns(), panel_rows);
    cost.then(factor.keeping(factor.peak()));
  }
  // From here on the correcting step counts its own sums, and any step may read held-out samples.
  cost = cost.keeping(cost.held - sums);
  if (load.batches.any_held_out)
    cost.then(InputReader::cost(load, Input::of(load.sharding, block, site), Phase::kCheck)
                  .then(quantizing)
                  .repeated(load.held_out_share() * real(count_checks(layers))));
  for (const Step* step : steps()) cost.then(step->cost(layers));
  cost = cost.then({.held = results}).keeping(results);
  if (!runs_compressed || !has_samples) return cost;
  return cost.then(served_cost(load, method, block, site, quantized, advances));
}

void check_fits_type(const CompressContext& context, bool fits, const std::string& module) {
  context.worker.cluster.together([&] {
    if (!fits)
      throw too_large_for_type(context.model.checkpoint().folder(), module, context.method.type);
  });
}

}  // namespace shardpress
