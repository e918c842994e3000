#pragma once

#include <optional>
#include <vector>
#include "calibrate/expert_compressor.h"
#include "runtime/snapshot.h"

namespace shardpress {

struct CacheScales {
  float keys;
  float values;
};

/// What happened to a block. It is the same on every rank.
struct BlockOutcome {
  std::vector<LayerOutcome> layers;
  /// Empty unless the job is calibrated.
  std::vector<ExpertOutcome> experts;
  std::optional<CacheScales> cache_scales;
};

/// Compresses a model's blocks, which must come in order, and carries the calibration samples
/// along. Everything is collective.
class BlockCompressor {
 public:
  BlockCompressor(const CompressContext& context, const Calibration& calibration,
                  MemoryPools& pools);

  /// Changes the block's weights in place.
  BlockOutcome compress(Block& block, const BlockSink& sink);
  /// Takes the samples through a block that is already compressed, just as `compress` did.
  void replay(Block& block, const CommittedBlock& committed);

  /// All that passes from one block to the next. Not collective.
  [[nodiscard]] NamedStores carried();

 private:
  /// The track in which the sites are observed.
  [[nodiscard]] Track& observed();
  [[nodiscard]] Smoothed smooth_block(const Block& block);
  /// Takes the real samples through a stage that has just been compressed.
  void walk_again(const Block& block, Stage stage);
  void route(Track& track, const Block& block, Lending lending = {});
  /// Routes the observed track, and the reference model's.
  void route_observed(const Block& block);
  void compress_mixture(const BlockSpec& block, bool feeds_another, const BlockSink& sink,
                        BlockOutcome& outcome);
  [[nodiscard]] ExpertFlows expert_flows(const BlockSpec& block, bool feeds_another);
  [[nodiscard]] std::optional<CacheScales> finish_cache(const BlockSpec& block,
                                                        const CacheObserver* cache,
                                                        const BlockSink& sink) const;

  CompressContext context_;
  const Method& method_;
  Calibration calibration_;
  MemoryPools& pools_;
  // None of these exists without samples.
  std::optional<Track> real_;
  /// A copy that goes through the dense block, for smoothing and for `Inputs::kBlock`.
  std::optional<Track> trial_;
  std::optional<BlockExecutor> executor_;
  /// The samples in the reference model, for error correction.
  std::optional<Track> dense_;
  std::optional<ReferenceModel> reference_;
};

}  // namespace shardpress
