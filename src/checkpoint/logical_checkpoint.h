#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "checkpoint/bitmask.h"
#include "checkpoint/quantization_config.h"

namespace shardpress {

/// A tensor as the dense model has it: its name, its shape, and the type that it decodes to.
struct LogicalTensor : TensorSpec {
  /// The tensors in the files that hold it, and their size.
  std::vector<std::string> stored;
  Index stored_bytes = 0;
  std::optional<QuantizedLayout> quantized;
  std::optional<BitmaskLayout> masked;
  /// A scale for a layer's input or for the KV cache, which a dense model does not have.
  bool scales_activations = false;
  /// See `LogicalCheckpoint::unfuse_experts`.
  enum class Form : std::uint8_t { kOnly, kFused, kUnfused } form = Form::kOnly;

  [[nodiscard]] Index elements() const;
  [[nodiscard]] bool is_stored_as_is() const {
    return !quantized && !masked && form == Form::kOnly;
  }
  /// The name without ".weight".
  [[nodiscard]] std::string module() const;
  /// How it is stored, for people: "BF16", or the scheme and the sparse format.
  [[nodiscard]] std::string storage() const;
};

/// Cuts a tensor's elements into runs of about a million. Those of a matrix are whole rows, unless
/// a row is longer than that. They depend on the shape alone.
[[nodiscard]] std::vector<Range> pieces_of(const std::vector<Index>& shape);

/// Any safetensors checkpoint, dense, quantized or sparse, as logical tensors that are decoded as
/// they are read. It knows nothing of architectures. Several threads may read at once.
class LogicalCheckpoint {
 public:
  /// Checks the headers against the config. Throws `InputError`, also for a packing that is not
  /// known and for the parts of a compressed weight that the config does not explain.
  explicit LogicalCheckpoint(const std::string& model);
  explicit LogicalCheckpoint(Checkpoint checkpoint);

  /// Lists experts that are stored fused a second time, a matrix to a tensor.
  void unfuse_experts();

  /// The tensors in the files, and each masked weight as if it were there too.
  [[nodiscard]] const Checkpoint& checkpoint() const { return checkpoint_; }
  /// Every tensor in the files belongs to exactly one of these, besides the unfused ones.
  [[nodiscard]] const std::map<std::string, LogicalTensor>& tensors() const { return tensors_; }
  /// Null if there is no such tensor.
  [[nodiscard]] const LogicalTensor* find(const std::string& name) const;
  [[nodiscard]] Index stored_bytes() const;
  /// The type in which a loader holds the model: the config's, else that of its largest float
  /// tensor.
  [[nodiscard]] FloatType model_type() const;
  /// Null if the config quantizes nothing.
  [[nodiscard]] const QuantizationConfig* quantization() const {
    return quantization_ ? &*quantization_ : nullptr;
  }

  /// A range of elements, in the tensor's type. Any range works; see `pieces_of`.
  [[nodiscard]] Bytes read(const LogicalTensor& tensor, Range elements) const;
  /// The same values, which need not be finite. Requires one of the float types.
  [[nodiscard]] std::vector<float> read_floats(const LogicalTensor& tensor, Range elements) const;
  /// `read_floats` for rows of a matrix.
  [[nodiscard]] std::vector<float> read_rows(const LogicalTensor& matrix, Range rows) const {
    return read_floats(matrix, rows.scaled(matrix.shape.at(1)));
  }

 private:
  /// Returns the sparse format.
  std::optional<BitmaskFormat> read_config();
  void add_masked(BitmaskFormat format, const std::string& module);
  void add_quantized(const std::string& module, FloatType type);
  void refuse_unexplained(const LogicalTensor& tensor) const;

  Checkpoint checkpoint_;
  std::optional<QuantizationConfig> quantization_;
  std::map<std::string, LogicalTensor> tensors_;
};

}  // namespace shardpress
