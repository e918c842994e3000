#pragma once

// Observing, compressing and running the sites of a block or an expert.

#include <functional>

#include "calibrate/committed_block.h"
#include "calibrate/saved_statistics.h"
#include "methods/smooth/smoothing.h"
#include "methods/step.h"
#include "runtime/mixture.h"
#include "runtime/walk.h"

namespace shardpress {

/// Takes results as they are ready. For experts, several tasks may be in a function at once.
/// All but the first may be null.
struct BlockSink {
  /// A finished layer, whose bytes can leave the device while the walk goes on.
  std::function<void(const BlockSpec& block, const CompressedLayer& layer)> layer;
  /// Collective among the worker's ranks. A layer that is pruned and not yet quantized.
  std::function<void(Worker worker, const BlockSpec& block, const Linear& linear)> pruned;
  StatisticsWriter* statistics = nullptr;
  /// Collective. Called before each wave of experts, and after the last.
  std::function<void()> pause;
  /// The rank that writes each expert; empty if that is not known.
  std::vector<int> writers;
  /// Collective among the worker's ranks. A set whose inputs are observed, before any step.
  std::function<void(LayerSet& set)> observed;
  /// Collective. Called when all before a block's experts is compressed. It returns further tokens
  /// for them, which are the last of each job that `expert_done` is given.
  std::function<std::vector<Flow>()> before_experts;
  std::function<void(const ExpertJob& job)> expert_done;
};

/// Where statistics come from: samples, a file, or nowhere if the method needs none.
struct Calibration {
  /// The samples of this rank's group, or an expert's tokens.
  const CalibrationBatches& batches;
  const SavedStatistics* saved = nullptr;
  /// If false, the caller fills `BlockCompressor::carried`.
  bool starts_at_embedding = true;
  /// If set, the block is only replayed: its layers take their values from here.
  const CommittedBlock* committed = nullptr;
};

/// The calibration of one block or expert.
struct SiteCalibration {
  const CompressContext& context;
  const Calibration& calibration;
  Block& block;
  Walk walk;
  /// Null unless errors are corrected.
  ReferenceModel* reference;
  const Smoothed& smoothed;
  const BlockSink& sink;
  /// Collective. If set, it gives the block quantizers for the KV cache that has just been seen.
  std::function<void()> quantize_cache;
  /// What has happened to each changed layer so far.
  std::vector<LayerOutcome> outcomes;

  /// Collective. Walks the block, with `calibrate` at each site, and returns the outcomes.
  [[nodiscard]] std::vector<LayerOutcome> run() &&;
  /// Collective. A `SiteVisit` that observes the input and compresses the layers in place. The site
  /// runs before it is compressed, unless the method's inputs are compressed.
  void calibrate(const Site& site, const std::function<void()>& advance);
};

/// The cost of `SiteCalibration::calibrate`, which holds the layers' stored results. `advances` is
/// the share of such sites that samples go on from.
[[nodiscard]] Cost site_cost(const Load& load, const Method& method, const BlockSpec& block,
                             const Site& site,
                             const std::function<Index(const LinearSpec&)>& stored_bytes,
                             double advances = 1);

/// What must be observed of a site's input.
[[nodiscard]] Needs needs_of(const Method& method, const Site& site);

/// The layers of a site that the method changes.
[[nodiscard]] std::vector<LayerShape> changed_layers(const Load& load, const Method& method,
                                                     const BlockSpec& block, const Site& site);

/// How often these layers' steps go through the held-out samples, if there are any.
[[nodiscard]] Index count_checks(std::span<const LayerShape> layers);

/// Collective. Throws unless a module's scales and weights fit the method's type.
void check_fits_type(const CompressContext& context, bool fits, const std::string& module);

}  // namespace shardpress
