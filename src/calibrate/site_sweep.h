#pragma once

#include <functional>
#include <span>
#include "calibrate/saved_statistics.h"
#include "methods/site_compressor.h"
#include "methods/smooth/smoothing.h"

namespace shardpress {

/// Takes results as they are ready. For experts, several threads may be in the first three at once.
/// All but the first may be null.
struct BlockSink {
  /// A finished layer, whose bytes can leave the device while the sweep goes on.
  std::function<void(const BlockSpec& block, const CompressedLayer& layer)> layer;
  /// Collective among the worker's ranks. A layer that is pruned and not yet quantized.
  std::function<void(Worker worker, const BlockSpec& block, const Linear& linear)> pruned;
  StatisticsWriter* statistics = nullptr;
  /// Collective. Called before each wave of experts, and after the last.
  std::function<void()> pause;
};

/// Samples on their way through a block or an expert, or the statistics that stand in for them.
struct Passage {
  const CalibrationBatches& batches;
  const SavedStatistics* saved = nullptr;
  /// Both are null without samples.
  BlockExecutor* executor = nullptr;
  ActivationStore* store = nullptr;
  ReferenceModel* reference = nullptr;
  CacheObserver* cache = nullptr;
  /// Whether the MLP's output is of any use.
  bool goes_on = true;
};

/// Collective. Observes, compresses and runs each of these sites that the block has, changing its
/// weights in place. A site runs before it is compressed unless the method's inputs are compressed.
void compress_sites(const CompressContext& context, const Passage& passage, const Block& block,
                    std::span<const Site> sites, const Smoothed& smoothed, const BlockSink& sink,
                    std::vector<LayerOutcome>& outcomes);

/// Collective. Throws unless a module's scales and weights fit the method's type.
void check_fits_type(const CompressContext& context, bool fits, const std::string& module);

}  // namespace shardpress
