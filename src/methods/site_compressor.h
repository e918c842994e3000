#pragma once

#include <limits>

#include "base/log.h"
#include "device/phase_clock.h"
#include "methods/held_out.h"
#include "methods/outcome.h"

namespace shardpress {

struct CompressedLayer {
  /// This rank's rows, which come to hold the compressed weights as a loader will see them.
  const Linear* linear;
  LayerOutcome outcome;
  std::optional<QuantizedRows> quantized;
  /// For a scheme that stores one.
  float input_scale = 0;

  [[nodiscard]] const std::string& module() const { return linear->spec->module; }
};

class CommittedBlock;

/// What stays the same from site to site.
struct CompressContext {
  Worker worker;
  const StoredModel& model;
  const Method& method;
  PhaseClock& clock;
  Log& log;
  /// See `CholeskyFactor::of`.
  Index panel_rows = 0;
  /// If set, the block is only replayed: its layers take their values from here.
  const CommittedBlock* committed = nullptr;
  /// How many different tokens the statistics rest on. Past any layer's needs it may be too low.
  Index tokens = std::numeric_limits<Index>::max();
  /// The most inputs that a layer has, in the block or expert at hand.
  Index widest = 0;
};

/// Not counting its experts.
[[nodiscard]] Index widest_input(const BlockSpec& block);

/// Corrects, prunes and quantizes layers that are fused and share one input, in that order.
/// Everything is collective.
class SiteCompressor {
 public:
  /// `inputs` may be empty if no layer needs them, and `held_out` null.
  SiteCompressor(const CompressContext& context, const InputStatistics& inputs,
                 const HeldOut* held_out, std::vector<CompressedLayer>& layers)
      : context_(context),
        device_(context.worker.device),
        inputs_(inputs),
        held_out_(held_out),
        layers_(layers) {}

  void correct(CompressedLayer& layer, CorrectionStep step);
  /// Calls `pruned` for each layer that it has pruned, before that is quantized.
  void compress(const std::function<void(const Linear&)>& pruned);

 private:
  void prune_layer(CompressedLayer& layer, const Pruning& pruning, Matrix uncompressed);
  void quantize(const Quantization& quantization, const std::vector<PaddedMatrix>& uncompressed);
  /// Quantizes a matrix for each of the layers.
  [[nodiscard]] std::vector<QuantizedRows> fit(const Quantization& quantization,
                                               const std::vector<Matrix>& matrices);
  /// Whether the layer's weights have more bits than the model's type holds.
  [[nodiscard]] bool has_moved(const CompressedLayer& layer) const;

  /// Whether the layer has zeros to keep, by this job's pruning or by an earlier one's.
  [[nodiscard]] bool is_sparse(const CompressedLayer& layer) const;
  /// With the damping that the count of tokens calls for.
  [[nodiscard]] HessianOptions steadied(HessianOptions settings) const;

  /// Null if the Hessian cannot be factored, and the layer must do `instead`.
  [[nodiscard]] const CholeskyFactor* factorization_for(CompressedLayer& layer,
                                                        const HessianOptions& asked,
                                                        Fallback instead);
  void complain(double damping, Fallback instead);

  const CompressContext& context_;
  Backend& device_;
  const InputStatistics& inputs_;
  const HeldOut* held_out_;
  std::vector<CompressedLayer>& layers_;
  // One at a time, since each is as large as the Hessian.
  std::optional<HessianOptions> factored_with_;
  std::optional<CholeskyFactor> factorization_;
  std::set<Fallback> complaints_;
};

}  // namespace shardpress
