#include "compress/block_compressor.h"

#include <cmath>
#include <utility>
#include "compress/survey.h"
#include "forward/embedding.h"

namespace shardpress {

BlockCompressor::BlockCompressor(const Workshop& shop, const Calibration& calibration, Rooms& rooms)
    : shop_(shop), method_(shop.method), calibration_(calibration), rooms_(rooms) {
  const Worker worker = shop.worker;
  const Architecture& model = shop.model.architecture();
  shop_.panel_rows = Sharding(worker, model).grain().panel_rows;
  if (!method_.needs_calibration() || calibration.saved != nullptr) return;
  const Batches batches = calibration.batches.all;
  shop_.clock.enter(Phase::kEmbed);
  const auto another = [&] {
    return Stream(worker.device, batches,
                  Sharding(worker, model).residual().of(worker.cluster.rank()).size(),
                  Precision::kFloat32, rooms.samples);
  };
  Stream residual = calibration.starts_at_embedding
                        ? embed(worker, shop.model, batches, rooms.samples)
                        : worker.cluster.agreed(another);
  worker.device.shed_idle_memory();
  worker.cluster.together([&] {
    Track& real = real_.emplace(make_track(std::move(residual), true));
    const bool is_observed = method_.inputs == Inputs::kBlock;
    if (is_observed || method_.smoothing) trial_.emplace(make_track(another(), is_observed));
    sweeper_.emplace(worker, model, model.blocks, batches, rooms.samples);
    if (!method_.correction) return;
    Track& dense = dense_.emplace(make_track(another(), true));
    if (calibration.starts_at_embedding) dense.residual.assign(real.residual);
    twin_.emplace(worker, model, model.blocks, dense.residual, rooms.samples);
  });
}

BlockCompressor::Track BlockCompressor::make_track(Stream residual, bool reaches_experts) {
  return {std::move(residual),
          make_mixture_inputs(shop_.worker, shop_.model.architecture(),
                              reaches_experts ? Batches(calibration_.batches.all) : Batches(),
                              rooms_.samples)};
}

BlockCompressor::Track& BlockCompressor::observed() {
  return method_.inputs == Inputs::kBlock ? trial_.value() : real_.value();
}

// One sweep serves every choice of inputs. They differ in whether a site runs before or after it is
// compressed, and in whether a second sweep follows.
BlockOutcome BlockCompressor::compress(Block& block, const BlockSink& sink) {
  const BlockSpec& spec = *block.spec;
  shop_.widest = widest_input(spec);
  const Smoothed smoothed = method_.smoothing ? smooth_block(block) : Smoothed();
  const bool feeds_another = &spec != &shop_.model.architecture().blocks.back();
  const bool sweeps_twice = sweeper_ && method_.inputs == Inputs::kBlock;
  const bool needs_cache =
      shop_.committed == nullptr && (method_.fp8_kv_cache || sink.statistics != nullptr);

  shop_.clock.enter(Phase::kForward);
  if (sweeps_twice) observed().residual.assign(real_.value().residual);
  std::optional<CacheObserver> cache;
  if (sweeper_ && needs_cache) cache.emplace(sweeper_->make_cache_observer());
  const Passage passage{.batches = calibration_.batches,
                        .saved = calibration_.saved,
                        .sweeper = sweeper_ ? &*sweeper_ : nullptr,
                        .stream = sweeper_ ? &observed().residual : nullptr,
                        .twin = twin_ ? &*twin_ : nullptr,
                        .cache = cache ? &*cache : nullptr,
                        .goes_on = feeds_another && !sweeps_twice};

  BlockOutcome outcome;
  compress_sites(shop_, passage, block, kAttentionSites, smoothed, sink, outcome.layers);
  if (sweeper_)
    route_track(
        observed(), block,
        calibrates_experts(method_, spec) ? Lending::of(shop_.model.architecture()) : Lending());
  if (dense_) route_track(*dense_, block);
  compress_sites(shop_, passage, block, kMlpSites, smoothed, sink, outcome.layers);
  if (needs_cache) outcome.cache_scales = finish_cache(spec, passage.cache, sink);
  if (sweeps_twice && feeds_another) sweep_again(block);
  if (spec.mixture) compress_mixture(spec, feeds_another, sink, outcome);
  return outcome;
}

void BlockCompressor::replay(Block& block, const CommittedBlock& committed) {
  shop_.committed = &committed;
  compress(block, {});
  shop_.committed = nullptr;
}

NamedStreams BlockCompressor::carried() {
  NamedStreams streams;
  if (real_) streams["residual"] = &real_->residual;
  if (dense_) streams["dense_residual"] = &dense_->residual;
  return streams;
}

Smoothed BlockCompressor::smooth_block(const Block& block) {
  shop_.clock.enter(Phase::kSmooth);
  Stream& trial = trial_.value().residual;
  trial.assign(real_.value().residual);
  BlockFeatures features;
  survey_sites(shop_.worker, shop_.model, sweeper_.value(), block, kSites, trial,
               calibration_.batches, features);
  return smooth(shop_.worker, shop_.model, method_, features, block);
}

void BlockCompressor::route_track(Track& track, const Block& block, Lending lending) {
  shop_.clock.enter(Phase::kForward);
  track.routing = {};
  track.routing = route(shop_.worker, sweeper_.value(), block, calibration_.batches, track.residual,
                        track.mixed, lending);
}

void BlockCompressor::sweep_again(const Block& block) {
  shop_.clock.enter(Phase::kForward);
  Track& real = real_.value();
  sweeper_.value().advance(block, kAttentionSites, real.residual);
  route_track(real, block);
  sweeper_.value().advance(block, kMlpSites, real.residual);
}

ExpertFlows BlockCompressor::expert_flows(bool feeds_another) {
  if (!sweeper_) return {};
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
    recorded = shop_.worker.cluster.agreed([&] { return saved->routing(block); });
  const Routing& routing = sweeper_ ? observed().routing : recorded;
  if (sink.statistics != nullptr) sink.statistics->write(block, routing);
  for (const LayerOutcome& layer :
       compress_experts(shop_, block, routing, expert_flows(feeds_another), saved, rooms_, sink)) {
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
    check_activations(shop_.worker, shop_.model, features,
                      "keys or values of " + block.attention_module);
    return largest_of(features);
  };
  const CacheRange range =
      cache != nullptr
          ? CacheRange{range_of(cache->keys), range_of(cache->values)}
          : shop_.worker.cluster.agreed([&] { return calibration_.saved->cache_range(block); });
  if (sink.statistics != nullptr) sink.statistics->write(block, range);
  if (!method_.fp8_kv_cache) return std::nullopt;
  const auto scale_of = [&](float largest) {
    const float scale = fp8_grid().fit_symmetric(largest, method_.type).scale;
    check_fits_type(shop_, std::isfinite(scale), block.attention_module);
    return scale;
  };
  return {{scale_of(range.keys), scale_of(range.values)}};
}

}  // namespace shardpress
