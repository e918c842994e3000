#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "checkpoint/logical_checkpoint.h"
#include "formats/model_tensors.h"
#include "models/inventory.h"

namespace shardpress {

/// Rows of a weight that is not quantized, as [outputs, inputs] however it is stored.
[[nodiscard]] std::vector<float> read_dense_weights(const Checkpoint& source,
                                                    const LinearSpec& linear, Range rows,
                                                    std::optional<FloatType> cast = std::nullopt);

/// The host's memory that a model takes for each of its tensors, as measured on a described
/// mixture. One that has no description takes about half.
constexpr Index kHeaderBytesPerTensor = 4000;

/// What a transform makes of a model. Its tensors are computed from that model's as they are read.
struct Transformed {
  ModelTensors model;
  /// The tensors, logical or stored, that have other values or names now.
  std::set<std::string> rewritten;
  /// The host's memory that reading takes, and more for each thread that reads.
  Index held_bytes = 0;
  Index thread_bytes = 0;
  /// What the user must be told, a sentence each.
  std::vector<std::string> notes;
};

/// A checkpoint, dense or compressed, seen as layers in float32.
class StoredModel {
 public:
  /// Checks the headers against the config, and reads no weights. With `cast`, every float is read
  /// as if it had been stored in that type. Throws `InputError`.
  explicit StoredModel(const std::string& model, std::optional<FloatType> cast = std::nullopt);

  /// The model that a transform has made of `from`.
  StoredModel(std::shared_ptr<const StoredModel> from, Transformed transformed);

  /// The model as its files hold it, before any transform.
  [[nodiscard]] const StoredModel& source() const { return from_ ? from_->source() : *this; }
  /// The model before the last transform; null for a source.
  [[nodiscard]] const StoredModel* earlier() const { return from_.get(); }
  /// What all transforms since the source add up to. Its `model` is empty.
  [[nodiscard]] const Transformed* transformed() const { return transformed_.get(); }
  [[nodiscard]] const LogicalCheckpoint& logical() const { return logical_; }
  [[nodiscard]] const Checkpoint& checkpoint() const { return logical_.checkpoint(); }
  [[nodiscard]] const Inventory& inventory() const { return inventory_; }
  [[nodiscard]] bool is_described() const { return architecture_.has_value(); }
  /// Whether release 0.2.0 described it too. What stored jobs mean must not change with each new
  /// family.
  [[nodiscard]] bool was_always_described() const;
  /// Throws `InputError` unless `is_described()`.
  [[nodiscard]] const Architecture& architecture() const;
  [[nodiscard]] std::optional<FloatType> cast() const { return cast_; }
  /// Describes the model's first layer for predicting a further token as further blocks, if its
  /// family knows that layer and `is_wanted` holds for one of its linear layers.
  void describe_prediction_layer(const std::function<bool(const std::string& module)>& is_wanted);
  /// Lists the head or the embedding, which must not be tied, as a layer that a job can quantize.
  /// With `walks`, the head also becomes a block. Call it after `describe_prediction_layer`.
  void list_end(Role role, bool walks);
  /// The blocks that a token passes on its way to the head.
  [[nodiscard]] std::span<const BlockSpec> main_blocks() const {
    return std::span(architecture().blocks).first(main_blocks_);
  }
  void cast_to(FloatType type) { cast_ = type; }

  /// Null if the module is stored dense.
  [[nodiscard]] const QuantizedLayout* layout_of(const std::string& module) const;
  /// The type of a layer's weight as it is cast, stored or dequantized.
  [[nodiscard]] FloatType weight_type(const LinearSpec& linear) const;
  /// Makes the model run as its dequantized weights would, with no activations quantized.
  void keep_weights_only() { weights_only_ = true; }

  /// Rows of a tensor, dequantized; elements, if it is a vector.
  [[nodiscard]] std::vector<float> read_rows(const std::string& name, Range rows) const;
  /// All of a float tensor, dequantized. Like a loader, it casts only weights and biases of layers.
  [[nodiscard]] std::vector<float> read_constant(const std::string& name) const;
  /// Elements of a table, dequantized. Such reads are too many to note, and need not be: a job
  /// reads the whole table when it carries that over.
  [[nodiscard]] std::vector<float> read_table(const std::string& name, Range elements) const;
  /// All of a tensor of integers. Throws `InputError` at one that is not `allowed`.
  [[nodiscard]] std::vector<Index> read_integers(const TensorShape& tensor, Range allowed) const;
  /// Elements of any float tensor, dequantized and in `type`. Throws `InputError` unless all are
  /// finite.
  [[nodiscard]] Bytes read_finite(const LogicalTensor& tensor, Range elements,
                                  FloatType type) const;
  /// Rows of a layer's weight, as [outputs, inputs] however it is stored. If it is quantized,
  /// `codes` may ask for what they were decoded from.
  [[nodiscard]] std::vector<float> read_weights(const LinearSpec& linear, Range rows,
                                                QuantizedMatrix* codes = nullptr) const;
  /// Starts the system reading what `read_weights` will need.
  void prefetch_weights(const LinearSpec& linear, Range rows) const;

  [[nodiscard]] std::optional<ActivationQuantizer> input_quantizer(const LinearSpec& linear) const;
  /// The quantizers of a block's cached keys and values, in that order.
  [[nodiscard]] std::array<std::optional<ActivationQuantizer>, 2> cache_quantizers(
      const BlockSpec& block) const;

  struct WeightReads {
    Index rows = 0;
    Index bytes = 0;
  };
  /// What `read_weights` has read so far. No thread may still be in it.
  [[nodiscard]] WeightReads weight_reads() const { return weight_reads_; }

 private:
  StoredModel(Checkpoint files, std::optional<FloatType> cast);

  [[nodiscard]] float read_scale(const std::string& name) const;
  [[nodiscard]] TensorNames names_in(const ShapesByName& shapes) const;
  [[nodiscard]] std::optional<std::string> find_cache_scale(const BlockSpec& block,
                                                            bool of_keys) const;
  void check_cache_scales(const Architecture& model) const;
  void check_tensors(const Architecture& model) const;
  void refuse_non_finite(std::span<const float> decoded, const std::string& name) const;

  std::shared_ptr<const StoredModel> from_;
  std::shared_ptr<const Transformed> transformed_;
  LogicalCheckpoint logical_;
  std::optional<Architecture> architecture_;
  std::optional<InputError> why_not_run_;
  Inventory inventory_;
  std::optional<FloatType> cast_;
  Index main_blocks_ = 0;
  bool weights_only_ = false;
  mutable WeightReads weight_reads_;
};

}  // namespace shardpress
