#include "calibrate/block_compressor.h"

#include <fmt/format.h>
#include <cmath>
#include <utility>

#include "calibrate/survey.h"
#include "methods/data_free.h"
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
  const TableChange as_served = method_.inputs == Inputs::kDense
                                    ? TableChange()
                                    : embedding_as_served(worker.device, context.model, method_);
  ActivationStore residual = calibration.starts_at_embedding
                                 ? embed(worker, context.model, batches, pools.samples, as_served)
                                 : worker.cluster.agreed(another);
  // The reference model starts from the dense embedding.
  std::optional<ActivationStore> exact;
  if (method_.correction && as_served && calibration.starts_at_embedding)
    exact = embed(worker, context.model, batches, pools.samples);
  worker.device.shed_idle_memory();
  worker.cluster.together([&] {
    Track& real = real_.emplace(worker, model, std::move(residual), pools.samples);
    // The stores that are read most often come first, and so stay on the device.
    if (method_.correction) {
      Track& dense =
          dense_.emplace(worker, model, exact ? std::move(*exact) : another(), pools.samples);
      if (calibration.starts_at_embedding && !exact) dense.residual.assign(real.residual);
    }
    const bool is_observed = method_.inputs == Inputs::kBlock;
    if (is_observed || method_.smoothing)
      trial_.emplace(worker, model, another(), pools.samples, is_observed);
    executor_.emplace(worker, model, model.blocks, batches, pools.samples);
    if (dense_) {
      reference_.emplace(worker, model, model.blocks, dense_->stores(),
                         calibration.batches.fitted_count, pools.samples);
    }
  });
}

Track& BlockCompressor::observed() {
  return method_.inputs == Inputs::kBlock ? trial_.value() : real_.value();
}

// One walk serves every choice of inputs. They differ in whether a site runs before or after it is
// compressed, and in whether a second walk follows.
BlockOutcome BlockCompressor::compress(Block& block, const BlockSink& sink) {
  const BlockSpec& spec = *block.spec;
  context_.widest = spec.widest_input();
  const Smoothed smoothed = method_.smoothing && !spec.is_head ? smooth_block(block) : Smoothed();
  const bool feeds_another = &spec != &context_.model.architecture().blocks.back();
  const bool walks_twice = executor_ && method_.inputs == Inputs::kBlock;
  const bool quantizes_cache = method_.fp8_kv_cache && method_.quantizes_activations;
  const bool needs_cache = (calibration_.committed == nullptr || quantizes_cache) &&
                           spec.attention() != nullptr &&
                           (method_.fp8_kv_cache || sink.statistics != nullptr);

  context_.clock.enter(Phase::kForward);
  if (walks_twice) observed().assign(real_.value());
  std::optional<CacheObserver> cache;
  if (executor_ && needs_cache) cache.emplace(context_.worker, *spec.attention());
  Walk walk;
  if (executor_) {
    walk = {&*executor_, observed().stores(), feeds_another && !walks_twice,
            cache ? &*cache : nullptr, [&] { route_observed(block); }};
  }
  BlockOutcome outcome;
  std::function<void()> quantize_cache;
  if (quantizes_cache) {
    quantize_cache = [&] {
      const auto [keys, values] = finish_cache(spec, walk.cache, {}).value();
      block.key_quantizer = {fp8_grid(), keys};
      block.value_quantizer = {fp8_grid(), values};
    };
  }
  ReferenceModel* reference = reference_ && !spec.is_head ? &*reference_ : nullptr;
  const auto take_stage = [&](const Walk& own) {
    if (reference != nullptr) reference->begin(block, own.stage);
    std::ranges::move(SiteCalibration{context_, calibration_, block, own, reference, smoothed, sink,
                                      quantize_cache}
                          .run(),
                      std::back_inserter(outcome.layers));
    if (walks_twice && feeds_another) walk_again(block, own.stage);
  };
  take_stage(walk);
  if (needs_cache) outcome.cache_scales = finish_cache(spec, walk.cache, sink);
  if (!spec.mixture) return outcome;
  compress_mixture(spec, feeds_another, sink, outcome);
  context_.clock.enter(Phase::kForward);
  if (needs_experts(spec, feeds_another)) take_stage(walk.after_experts());
  return outcome;
}

void BlockCompressor::walk_again(const Block& block, Stage stage) {
  context_.clock.enter(Phase::kForward);
  Track& real = real_.value();
  const Walk walk{&executor_.value(), real.stores(), true, nullptr, [&] { route(real, block); }};
  walk_block(block, stage == Stage::kBeforeExperts ? walk : walk.after_experts());
}

void BlockCompressor::replay(Block& block, const CommittedBlock& committed) {
  calibration_.committed = &committed;
  compress(block, {});
  calibration_.committed = nullptr;
}

NamedStores BlockCompressor::carried() {
  NamedStores stores;
  const auto add = [&](const std::string& prefix, Track& track) {
    stores[prefix + "residual"] = &track.residual;
    for (auto& [value, store] : track.others) {
      if (value == kTokenEmbedding) {
        stores[prefix + "embedding"] = &store;
      } else if (is_in_snapshots(value)) {
        stores[fmt::format("{}stream_{}", prefix, stream_value(0) - value)] = &store;
      }
    }
  };
  if (real_) add("", *real_);
  if (dense_) add("dense_", *dense_);
  return stores;
}

Smoothed BlockCompressor::smooth_block(const Block& block) {
  context_.clock.enter(Phase::kSmooth);
  Track& trial = trial_.value();
  trial.assign(real_.value());
  const BlockFeatures features =
      survey_block(context_.worker, context_.model, block,
                   {&executor_.value(), trial.stores(), false}, calibration_.batches);
  return smooth(context_.worker, context_.model, method_, features, block);
}

void BlockCompressor::route(Track& track, const Block& block, Lending lending) {
  context_.clock.enter(Phase::kForward);
  track.route(context_.worker, executor_.value(), block, calibration_.batches, lending);
}

void BlockCompressor::route_observed(const Block& block) {
  const bool lends = calibrates_experts(method_, *block.spec);
  route(observed(), block, lends ? Lending::of(context_.model.architecture()) : Lending());
  if (dense_) route(*dense_, block);
}

ExpertFlows BlockCompressor::expert_flows(const BlockSpec& block, bool feeds_another) {
  if (!executor_) return {};
  const MixtureSpec& mixture = block.mixture.value();
  const bool walks_twice = method_.inputs == Inputs::kBlock;
  ExpertFlows flows{.observed = Flow::of(observed(), mixture,
                                         needs_experts(block, feeds_another && !walks_twice))};
  if (walks_twice && feeds_another) flows.after = Flow::of(real_.value(), mixture, true);
  if (!dense_) return flows;
  flows.ideal = {&observed().routing, &dense_->others.at(kExpertInput), nullptr};
  if (needs_experts(block, feeds_another)) flows.before = Flow::of(*dense_, mixture, true);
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
  ExpertFlows flows = expert_flows(block, feeds_another);
  if (sink.before_experts) flows.further = sink.before_experts();
  for (const LayerOutcome& layer :
       compress_experts(context_, block, routing, flows, calibration_, pools_, sink)) {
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
                      "keys or values of " + block.attention()->module);
    return largest_of(features);
  };
  const CacheRange range =
      cache != nullptr
          ? CacheRange{range_of(cache->keys), range_of(cache->values)}
          : context_.worker.cluster.agreed([&] { return calibration_.saved->cache_range(block); });
  if (sink.statistics != nullptr) sink.statistics->write(block, range);
  if (!method_.fp8_kv_cache) return std::nullopt;
  Grid grid = fp8_grid();
  grid.rules = method_.cache_rules;
  const auto scale_of = [&](float largest) {
    const float scale = grid.fit_symmetric(largest, method_.type).scale;
    check_fits_type(context_, std::isfinite(scale), block.attention()->module);
    return scale;
  };
  return {{scale_of(range.keys), scale_of(range.values)}};
}

}  // namespace shardpress
