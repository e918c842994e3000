#pragma once

#include "methods/correct/correction.h"
#include "methods/layer_shape.h"

namespace shardpress {

/// Judges the weights of one site's layers on samples that took no part in fitting them.
class HeldOut {
 public:
  /// Collective. Visits those samples' inputs.
  using Inputs = std::function<void(const InputVisit&)>;

  /// Without a reference model, the goal is the output of the uncompressed layer on the same
  /// inputs.
  HeldOut(Worker worker, Inputs inputs, Batches batches, ReferenceModel* reference)
      : worker_(worker), inputs_(std::move(inputs)), batches_(batches), reference_(reference) {}

  /// Collective. The multiple of `step` that, added to `start`, leaves the least error; 1 if the
  /// step changes no output. `uncompressed` is read only without a reference model.
  [[nodiscard]] double best_multiple(const Linear& linear, Matrix uncompressed, Matrix start,
                                     Matrix step) const;

  /// Collective. Whether the layer's weights as they are now leave no more error than `plain`.
  [[nodiscard]] bool accepts(const Linear& linear, Matrix uncompressed, Matrix plain) const;

  /// The cost of either check, without reading the inputs. It is 0 if no samples are held out.
  [[nodiscard]] static Cost cost(const LayerShape& layer);

 private:
  Worker worker_;
  Inputs inputs_;
  Batches batches_;
  ReferenceModel* reference_;
};

}  // namespace shardpress
