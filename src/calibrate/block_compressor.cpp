#include "calibrate/block_compressor.h"

#include <cmath>
#include <utility>
#include "calibrate/survey.h"
#include "runtime/embedding.h"

namespace shardpress {

BlockCompressor::BlockCompressor(const CompressContext& context, const Calibration& calibration,
                                 MemoryPools& pools)
    : context_(context), method_(context.method), calibration_(calibration), pools_(pools) {
  const Worker worker = context.worker;
  const Architecture& model = context.model.architecture();
  context_.panel_rows = Sharding(worker, model).tile_sizes().panel_rows;
  if (!method_.needs_calibration() || calibration.saved != nullptr) return;
  const Batches batches = calibration.batches.all;
  context_.clock.enter(Phase::kEmbed);
  const auto another = [&] {
    return ActivationStore(worker.device, batches,
                           Sharding(worker, model).residual().of(worker.cluster.rank()).size(),
                           Precision::kFloat32, pools.samples);
  };
  ActivationStore residual = calibration.starts_at_embedding
                                 ? embed(worker, context.model, batches, pools.samples)
                                 : worker.cluster.agreed(another);
  worker.device.shed_idle_memory();
  worker.cluster.together([&] {
    Track& real = real_.emplace(make_track(std::move(residual), true));
    const bool is_observed = method_.inputs == Inputs::kBlock;
    if (is_observed || method_.smoothing) trial_.emplace(make_track(another(), is_observed));
    executor_.emplace(worker, model, model.blocks, batches, pools.samples);
    if (!method_.correction) return;
    Track& dense = dense_.emplace(make_track(another(), true));
    if (calibration.starts_at_embedding) dense.residual.assign(real.residual);
    reference_.emplace(worker, model, model.blocks, dense.residual, pools.samples);
  });
}

BlockCompressor::Track BlockCompressor::make_track(ActivationStore residual, bool reaches_experts) {
  return {std::move(residual),
          make_mixture_inputs(context_.worker, context_.model.architecture(),
                              reaches_experts ? Batches(calibration_.batches.all) : Batches(),
                              pools_.samples)};
}

BlockCompressor::Track& BlockCompressor::observed() {
  return method_.inputs == Inputs::kBlock ? trial_.value() : real_.value();
}

// One sweep serves every choice of inputs. They differ in whether a site runs before or after it is
// compressed, and in whether a second sweep follows.
BlockOutcome BlockCompressor::compress(Block& block, const BlockSink& sink) {
  const BlockSpec& spec = *block.spec;
  context_.widest = widest_input(spec);
  const Smoothed smoothed = method_.smoothing ? smooth_block(block) : Smoothed();
  const bool feeds_another = &spec != &context_.model.architecture().blocks.back();
  const bool sweeps_twice = executor_ && method_.inputs == Inputs::kBlock;
  const bool needs_cache =
      context_.committed == nullptr && (method_.fp8_kv_cache || sink.statistics != nullptr);

  context_.clock.enter(Phase::kForward);
  if (sweeps_twice) observed().residual.assign(real_.value().residual);
  std::optional<CacheObserver> cache;
  if (executor_ && needs_cache) cache.emplace(executor_->make_cache_observer());
  const Passage passage{.batches = calibration_.batches,
                        .saved = calibration_.saved,
                        .executor = executor_ ? &*executor_ : nullptr,
                        .store = executor_ ? &observed().residual : nullptr,
                        .reference = reference_ ? &*reference_ : nullptr,
                        .cache = cache ? &*cache : nullptr,
                        .goes_on = feeds_another && !sweeps_twice};

  BlockOutcome outcome;
  compress_sites(context_, passage, block, kAttentionSites, smoothed, sink, outcome.layers);
  if (executor_)
    route_track(
        observed(), block,
        calibrates_experts(method_, spec) ? Lending::of(context_.model.architecture()) : Lending());
  if (dense_) route_track(*dense_, block);
  compress_sites(context_, passage, block, kMlpSites, smoothed, sink, outcome.layers);
  if (needs_cache) outcome.cache_scales = finish_cache(spec, passage.cache, sink);
  if (sweeps_twice && feeds_another) sweep_again(block);
  if (spec.mixture) compress_mixture(spec, feeds_another, sink, outcome);
  return outcome;
}

void BlockCompressor::replay(Block& block, const CommittedBlock& committed) {
  context_.committed = &committed;
  compress(block, {});
  context_.committed = nullptr;
}

NamedStores BlockCompressor::carried() {
  NamedStores stores;
  if (real_) stores["residual"] = &real_->residual;
  if (dense_) stores["dense_residual"] = &dense_->residual;
  return stores;
}

Smoothed BlockCompressor::smooth_block(const Block& block) {
  context_.clock.enter(Phase::kSmooth);
  ActivationStore& trial = trial_.value().residual;
  trial.assign(real_.value().residual);
  BlockFeatures features;
  survey_sites(context_.worker, context_.model, executor_.value(), block, kSites, trial,
               calibration_.batches, features);
  return smooth(context_.worker, context_.model, method_, features, block);
}

void BlockCompressor::route_track(Track& track, const Block& block, Lending lending) {
  context_.clock.enter(Phase::kForward);
  track.routing = {};
  track.routing = route(context_.worker, executor_.value(), block, calibration_.batches,
                        track.residual, track.mixed, lending);
}

void BlockCompressor::sweep_again(const Block& block) {
  context_.clock.enter(Phase::kForward);
  Track& real = real_.value();
  executor_.value().advance(block, kAttentionSites, real.residual);
  route_track(real, block);
  executor_.value().advance(block, kMlpSites, real.residual);
}

ExpertFlows BlockCompressor::expert_flows(bool feeds_another) {
  if (!executor_) return {};
  const auto onwards = [&](Track& track) {
    return feeds_another ? std::optional(Flow{&track.routing, &track.mixed, &track.residual})
                         : std::nullopt;
  };
  Track& seen = observed();
  const Flow dead_end{&seen.routing, &seen.mixed, nullptr};
  ExpertFlows flows{.observed = dead_end};
  if (method_.inputs == Inputs::kBlock) {
    flows.after = onwards(real_.value());
  } else if (feeds_another) {
    flows.observed = onwards(seen);
  }
  if (dense_) {
    flows.ideal = {&seen.routing, &dense_->mixed, nullptr};
    flows.before = onwards(*dense_);
  }
  return flows;
}

void BlockCompressor::compress_mixture(const BlockSpec& block, bool feeds_another,
                                       const BlockSink& sink, BlockOutcome& outcome) {
  const SavedStatistics* saved = calibration_.saved;
  Routing recorded{std::vector<Route>(block.experts().size())};
  if (saved != nullptr)
    recorded = context_.worker.cluster.agreed([&] { return saved->routing(block); });
  const Routing& routing = executor_ ? observed().routing : recorded;
  if (sink.statistics != nullptr) sink.statistics->write(block, routing);
  for (const LayerOutcome& layer : compress_experts(
           context_, block, routing, expert_flows(feeds_another), saved, pools_, sink)) {
    outcome.layers.push_back(layer);
  }
  if (!method_.needs_calibration()) return;
  const bool may_borrow = calibrates_experts(method_, block);
  for (std::size_t i = 0; i < routing.routes.size(); ++i) {
    outcome.experts.push_back({&block.experts()[i], routing.routes[i].routed,
                               may_borrow ? routing.routes[i].borrowed : 0});
  }
}

std::optional<CacheScales> BlockCompressor::finish_cache(const BlockSpec& block,
                                                         const CacheObserver* cache,
                                                         const BlockSink& sink) const {
  const auto range_of = [&](const FeatureObserver& observer) {
    const std::vector<FeatureStatistic> features = observer.finish();
    check_activations(context_.worker, context_.model, features,
                      "keys or values of " + block.attention_module);
    return largest_of(features);
  };
  const CacheRange range =
      cache != nullptr
          ? CacheRange{range_of(cache->keys), range_of(cache->values)}
          : context_.worker.cluster.agreed([&] { return calibration_.saved->cache_range(block); });
  if (sink.statistics != nullptr) sink.statistics->write(block, range);
  if (!method_.fp8_kv_cache) return std::nullopt;
  const auto scale_of = [&](float largest) {
    const float scale = fp8_grid().fit_symmetric(largest, method_.type).scale;
    check_fits_type(context_, std::isfinite(scale), block.attention_module);
    return scale;
  };
  return {{scale_of(range.keys), scale_of(range.values)}};
}

}  // namespace shardpress
