#pragma once

#include <optional>
#include <vector>

#include "checkpoint/stored_model.h"
#include "cluster/partition.h"
#include "device/buffer.h"

namespace shardpress {

/// A rank's rows of a linear layer.
struct Linear {
  const LinearSpec* spec;
  Partition partition;
  Range rows;
  Buffer<float> values;
  /// Null if the layer has none.
  Buffer<float> bias;
  std::optional<ActivationQuantizer> input_quantizer;

  [[nodiscard]] Matrix weights() const { return dense_view(values, rows.size(), spec->columns); }
};

/// A layer's weights as they are now, in the form that products read.
struct WeightOperand {
  const Linear* linear;
  /// Empty if `weights` are the layer's own.
  Buffer<std::byte> copy;
  Operand weights;
};

[[nodiscard]] WeightOperand operand_of(Worker worker, const Linear& linear);
/// With any other stride, a tile's alignment would depend on its place among the rank's rows.
[[nodiscard]] constexpr bool needs_copy(Index columns, Precision precision) {
  return precision != Precision::kFloat32 || columns % 4 != 0;
}

class Norm {
 public:
  Norm(Backend& device, const StoredModel& model, const NormSpec& spec);

  void apply(Backend& device, Matrix input, Operand output) const;

  [[nodiscard]] const Buffer<float>& weight() const { return weight_; }
  /// Empty for an RMS norm.
  [[nodiscard]] const Buffer<float>& bias() const { return bias_; }

 private:
  Buffer<float> weight_;
  Buffer<float> bias_;
  float epsilon_;
};

/// All of a mixture's router.
struct Router {
  Buffer<std::byte> values;
  Operand weights;
  Buffer<float> bias;
};

/// A rank's share of one block without its experts, or all of one expert, in the back end's memory.
struct Block {
  const BlockSpec* spec;
  PerSite<std::vector<Linear>> linears;
  PerSite<std::optional<Norm>> norms_before;
  PerSite<std::optional<Norm>> norms_after;
  Router router;
  std::optional<Norm> query_norm;
  std::optional<Norm> key_norm;
  std::optional<ActivationQuantizer> key_quantizer;
  std::optional<ActivationQuantizer> value_quantizer;
};

/// Reads a block's norms, biases and scales, and makes room for this rank's rows of its weights.
[[nodiscard]] Block allocate_block(Worker worker, const StoredModel& model, const BlockSpec& spec);

/// How many rows of a matrix to read at once: a multiple of 16, and little for the host to hold.
[[nodiscard]] Index rows_per_read(Index columns);

}  // namespace shardpress
