#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "formats/bitmask/bitmask.h"
#include "formats/compressed_tensors/quantization_config.h"
#include "formats/released/gptq_layers.h"
#include "models/fused_experts.h"

namespace shardpress {

/// A tensor as the dense model has it: its name, its shape, and the type that it dequantizes to.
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
  /// Set if it is cut from other logical tensors, or joined from them.
  std::shared_ptr<const LazyTensor> view;

  [[nodiscard]] Index elements() const;
  [[nodiscard]] bool is_stored_as_is() const {
    return !quantized && !masked && form == Form::kOnly && !view;
  }
  /// The name without ".weight".
  [[nodiscard]] std::string module() const;
  /// How it is stored, for people: "BF16", or the scheme and the sparse format.
  [[nodiscard]] std::string storage() const;
};

using LogicalTensors = std::map<std::string, LogicalTensor>;

/// Cuts a tensor's elements into runs of about a million. Those of a matrix are whole rows, unless
/// a row is longer than that. They depend on the shape alone.
[[nodiscard]] std::vector<Range> pieces_of(const std::vector<Index>& shape);
/// The runs of `pieces_of` start at multiples of this many elements.
[[nodiscard]] Index piece_step(const std::vector<Index>& shape);

/// Any safetensors checkpoint, dense, quantized or sparse, as logical tensors that are decoded as
/// they are read. It knows nothing of architectures. Several threads may read at once.
class LogicalCheckpoint {
 public:
  /// Checks the headers against the config. Throws `InputError`, also for a packing that is not
  /// known and for the parts of a compressed weight that the config does not explain.
  explicit LogicalCheckpoint(const std::string& model);
  explicit LogicalCheckpoint(Checkpoint checkpoint);

  /// Lists experts that are stored fused a second time, a matrix to a tensor. Lets `find` find the
  /// tensors that split experts are fused into.
  void unfuse_experts();
  /// The mixtures whose experts are stored fused, or must be for transformers.
  [[nodiscard]] const std::vector<FusedMixture>& mixtures() const { return mixtures_; }
  /// `tensors()`, with a tensor for each expert and projection of the mixtures that are chosen.
  /// The result refers to the checkpoint, which `unfuse_experts` must not have changed.
  [[nodiscard]] LogicalTensors with_split_experts(
      const std::function<bool(const FusedMixture&)>& is_chosen) const;
  /// `with_split_experts`, but with all experts as transformers loads them unquantized.
  [[nodiscard]] LogicalTensors with_loadable_experts() const;

  /// The tensors in the files, and each masked or repacked one as if it were there too.
  [[nodiscard]] const Checkpoint& checkpoint() const { return *checkpoint_; }
  /// Every tensor in the files belongs to exactly one of these, besides the unfused ones.
  [[nodiscard]] const LogicalTensors& tensors() const { return tensors_; }
  /// Null if there is no such tensor.
  [[nodiscard]] const LogicalTensor* find(const std::string& name) const;
  /// The shapes of `tensors()`, but for those that `unfuse_experts` has split.
  [[nodiscard]] ShapesByName shapes() const;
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
  /// `read` as float32 values, which need not be finite. Requires one of the float types.
  [[nodiscard]] std::vector<float> read_floats(const LogicalTensor& tensor, Range elements) const;

 private:
  /// Reads `quantization_config`, and returns the sparse format that it declares.
  std::optional<BitmaskFormat> read_config();
  void add_masked(BitmaskFormat format, const std::string& module);
  void add_all_quantized(const QuantizationConfig& config);
  void add_quantized(const QuantizedLayout& layout, const std::string& module, FloatType type);
  void add_repacked(const RepackedLayer& layer, FloatType type);
  /// Lists a quantized weight in place of the logical tensors that are its `parts`.
  void replace_parts(LogicalTensor weight, const std::vector<std::string>& parts);
  void refuse_unexplained(const LogicalTensor& tensor) const;
  [[nodiscard]] LazyTensor lazy(const LogicalTensor& tensor) const;
  /// A view for each matrix in a mixture's fused tensors, and then for each renamed tensor.
  [[nodiscard]] std::vector<LogicalTensor> views_of(const FusedMixture& mixture) const;
  [[nodiscard]] LogicalTensor join(const FusedTensor& fused, const LogicalTensors& parts) const;

  /// Views point to the checkpoint, so it must not move.
  std::unique_ptr<Checkpoint> checkpoint_;
  std::optional<QuantizationConfig> quantization_;
  LogicalTensors tensors_;
  std::vector<FusedMixture> mixtures_;
  LogicalTensors joined_;
};

}  // namespace shardpress
