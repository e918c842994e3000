#pragma once

// Compressing some rows of a layer with no data, and with no help from other ranks.

#include "formats/compressed_tensors/quantized_layout.h"
#include "methods/method.h"
#include "runtime/embedding.h"

namespace shardpress {

struct DataFreeRows {
  const LinearSpec& linear;
  /// A multiple of `independent_rows`.
  Index first;
  /// The largest magnitude in the layer and its siblings, if a scale spans them.
  float largest_in_set;
  /// Without a layout, the rows are stored as floats of `dense_type`.
  std::optional<QuantizedLayout> layout;
  FloatType dense_type;
  /// The source's codes and scales, for a layer whose codes pass through.
  QuantizedMatrix* source = nullptr;
};

struct Tally {
  Index zeros = 0;
  /// The norm of the change in a layer's first weights, over their norm. Only its first rows have
  /// it.
  std::optional<double> weight_error;

  void add(const Tally& other) {
    zeros += other.zeros;
    if (other.weight_error) weight_error = other.weight_error;
  }
};

/// Runs of this many rows can be compressed and stored without the rest.
[[nodiscard]] Index independent_rows(const Method& method, const LinearSpec& linear);
/// Gives rows of the embedding the values that a loader will decode. Null if they stay as they are.
[[nodiscard]] TableChange embedding_as_served(Backend& device, const StoredModel& model,
                                              const Method& method);

/// The most that `compress_rows` takes of a GPU's memory.
[[nodiscard]] Index data_free_bytes(Index rows, Index columns);

/// Adds the rows' stored bytes to `parts`, and spoils `weights`, which are in host memory. Returns
/// nothing if a result is not finite.
[[nodiscard]] std::optional<Tally> compress_rows(Backend& device, const Method& method,
                                                 const DataFreeRows& rows, std::span<float> weights,
                                                 TensorPieces& parts);

}  // namespace shardpress
