#include "checkpoint/stored_model.h"

#include <fmt/format.h>

#include <atomic>
#include <nlohmann/json.hpp>

#include "base/remedies.h"
#include "engine/loader_table.h"
#include "formats/output_format.h"
#include "models/family.h"
#include "models/unusual_tensors.h"

namespace shardpress {
namespace {

Checkpoint open_whole(const std::string& model) {
  const ModelLocation location = locate_model(model);
  refuse_one_shard(location);
  return open_checkpoint(location);
}

// Describes the model as if the config named the class that the tensors were saved from.
Architecture describe_bare_backbone(const Checkpoint& source, const TensorNames& names) {
  Json config = source.config_json();
  config["architectures"] = Json::array({"Model"});
  return describe_architecture(Fields(config, source.folder() / kConfigName), names);
}

}  // namespace

StoredModel::StoredModel(const std::string& model, std::optional<FloatType> cast)
    : StoredModel(open_whole(model), cast) {}

StoredModel::StoredModel(std::shared_ptr<const StoredModel> from, Transformed transformed)
    : StoredModel(adopt(transformed.model, from->checkpoint().files()), from->cast_) {
  weights_only_ = from->weights_only_;
  transformed.model = {};
  if (const Transformed* earlier = from->transformed()) {
    transformed.rewritten.insert(earlier->rewritten.begin(), earlier->rewritten.end());
    transformed.held_bytes += earlier->held_bytes;
    transformed.thread_bytes += earlier->thread_bytes;
    transformed.notes.insert(transformed.notes.begin(), earlier->notes.begin(),
                             earlier->notes.end());
  }
  transformed.held_bytes += kHeaderBytesPerTensor * std::ssize(from->checkpoint().tensors());
  transformed_ = std::make_shared<const Transformed>(std::move(transformed));
  from_ = std::move(from);
}

StoredModel::StoredModel(Checkpoint files, std::optional<FloatType> cast)
    : logical_(std::move(files)), cast_(cast) {
  const Fields config = checkpoint().config();
  logical_.unfuse_experts();
  bool by_names = is_listed_by_names(config);
  const ShapesByName shapes = logical_.shapes();
  const TensorNames names = names_in(shapes);
  try {
    Architecture described = describe_architecture(config, names);
    why_not_run_ = why_unusual(config, described, shapes);
    const bool is_unusual = why_not_run_.has_value();
    if (is_unusual && described.head == described.embedding) {
      // With tied embeddings, a bare backbone is the whole model under other names.
      described = describe_bare_backbone(checkpoint(), names);
      why_not_run_ = why_unusual(config, described, shapes);
    }
    if (!why_not_run_) {
      check_tensors(described);
      main_blocks_ = std::ssize(described.blocks);
      architecture_ = std::move(described);
    }
    by_names |= is_unusual;
  } catch (const InputError& error) {
    if (!by_names) throw;
    why_not_run_ = error;
  }
  std::vector<TensorShape> matrices;
  std::vector<std::string> unsplit;
  for (const auto& [name, tensor] : logical_.tensors()) {
    if (tensor.bytes() == 0 || tensor.form == LogicalTensor::Form::kFused) continue;
    if (looks_like_fused_experts(name, tensor.shape) && !is_auxiliary(config, name)) {
      unsplit.push_back(name);
    } else if (tensor.shape.size() == 2 && float_type_of(tensor.dtype)) {
      matrices.push_back({name, tensor.shape});
    }
  }
  const Family* family = find_family(config);
  inventory_ =
      take_inventory(config, by_names ? nullptr : &architecture(), std::move(matrices),
                     family != nullptr ? family->dense : std::span<const std::string_view>());
  inventory_.unsplit_experts = std::move(unsplit);
  for (FusedSet& set : inventory_.sets) {
    const LogicalTensor* weight = logical_.find(set.layers.front().weight());
    if (weight != nullptr && weight->form == LogicalTensor::Form::kUnfused)
      set.stored_in = weight->stored.front();
  }
  if (by_names) correct_inventory(look_up_model(config, inventory_), inventory_);
}

TensorNames StoredModel::names_in(const ShapesByName& shapes) const {
  return {.contains = [this](const std::string& name) { return logical_.find(name) != nullptr; },
          .count = std::ssize(logical_.tensors()),
          .shapes = &shapes};
}

void StoredModel::describe_prediction_layer(
    const std::function<bool(const std::string& module)>& is_wanted) {
  const ShapesByName shapes = logical_.shapes();
  TensorNames names = names_in(shapes);
  names.with_prediction_layer = true;
  Architecture longer = describe_architecture(checkpoint().config(), names);
  const std::vector<const LinearSpec*> linears = longer.linears();
  if (std::none_of(linears.begin() + std::ssize(architecture().linears()), linears.end(),
                   [&](const LinearSpec* each) { return is_wanted(each->module); }))
    return;
  check_tensors(longer);
  architecture_ = std::move(longer);
}

void StoredModel::list_end(Role role, bool walks) {
  Architecture& model = architecture_.value();
  const std::string module = module_of(role == Role::kHead ? model.head : model.embedding);
  inventory_.sets.push_back(
      {.layers = {{module, model.vocabulary, model.hidden}}, .on_request = true, .role = role});
  if (role != Role::kHead || !walks) return;
  model.add_head_block(main_blocks_);
  inventory_.blocks.push_back(module + ".");
}

bool StoredModel::was_always_described() const {
  constexpr auto kFirstFamilies = std::to_array<std::string_view>(
      {"llama", "mistral", "qwen2", "qwen3", "gpt2", "mixtral", "qwen3_moe", "ernie4_5",
       "ernie4_5_moe", "deepseek_v3", "glm", "glm4", "chatglm"});
  return is_described() && std::ranges::count(kFirstFamilies, architecture_->family) > 0;
}

const Architecture& StoredModel::architecture() const {
  if (architecture_) return *architecture_;
  throw InputError(why_not_run_.value());
}

// Model Optimizer can cast keys and values as they are, and then stores no scales at all.
std::optional<std::string> StoredModel::find_cache_scale(const BlockSpec& block,
                                                         bool of_keys) const {
  const Dialect dialect = logical_.quantization()->cache_dialect();
  const std::size_t side = of_keys ? 0 : 1;
  std::string usual = cache_scales(block, dialect).at(side).name;
  if (dialect != Dialect::kModelOpt) return usual;
  for (const std::string& name : {usual, module_of(usual) + ".output_scale",
                                  cache_scales(block, Dialect::kCompressedTensors).at(side).name}) {
    if (checkpoint().contains(name)) return name;
  }
  return std::nullopt;
}

void StoredModel::check_tensors(const Architecture& model) const {
  for (const TensorShape& tensor : model.other_tensors()) {
    const LogicalTensor* found = logical_.find(tensor.name);
    const bool is_decoded = found != nullptr && found->quantized;
    if (!is_decoded || found->shape != tensor.shape) checkpoint().expect(tensor.name, tensor.shape);
  }
  for (const TensorShape& tensor : model.integer_tensors()) {
    const bool is_narrow =
        checkpoint().contains(tensor.name) && checkpoint().tensor(tensor.name).dtype == kI32;
    checkpoint().expect(tensor.name, tensor.shape, is_narrow ? kI32 : kI64);
  }
  const QuantizationConfig* quantization = logical_.quantization();
  for (const LinearSpec* linear : model.linears()) {
    const QuantizedLayout* layout = layout_of(linear->module);
    // Releases need not list every layer that they leave dense.
    if (layout == nullptr && quantization != nullptr && logical_.find(linear->weight()) == nullptr)
      layout = quantization->layout_of(linear->module);
    if (layout != nullptr) {
      layout->check(checkpoint(), *linear);
    } else {
      checkpoint().expect(linear->weight(), linear->stored_shape());
    }
  }
  if (quantization != nullptr && quantization->kv_cache()) check_cache_scales(model);
}

void StoredModel::check_cache_scales(const Architecture& model) const {
  for (const BlockSpec& block : model.blocks) {
    if (block.attention() == nullptr) continue;
    for (const bool of_keys : {true, false}) {
      if (const auto name = find_cache_scale(block, of_keys)) expect_scalar(checkpoint(), *name);
    }
  }
}

const QuantizedLayout* StoredModel::layout_of(const std::string& module) const {
  const LogicalTensor* weight = logical_.find(module + ".weight");
  return weight != nullptr && weight->quantized ? &*weight->quantized : nullptr;
}

FloatType StoredModel::weight_type(const LinearSpec& linear) const {
  return cast_.value_or(float_type_of(logical_.tensors().at(linear.weight()).dtype).value());
}

void StoredModel::refuse_non_finite(std::span<const float> decoded, const std::string& name) const {
  if (!first_non_finite(decoded)) return;
  throw InputError(checkpoint().folder(), "'" + name + "' decodes to NaN or infinity", kDamaged);
}

Bytes StoredModel::read_finite(const LogicalTensor& tensor, Range elements, FloatType type) const {
  if (tensor.quantized) {
    Bytes bytes = narrow(logical_.read_floats(tensor, elements), type);
    refuse_non_finite(widen(bytes, type), tensor.name);
    return bytes;
  }
  if (tensor.dtype == dtype_of(type)) {
    Bytes bytes = logical_.read(tensor, elements);
    if (all_finite(bytes, type)) return bytes;
  }
  return narrow(checkpoint().read_floats(checkpoint().tensor(tensor.name), elements, type), type);
}

std::vector<float> StoredModel::read_rows(const std::string& name, Range rows) const {
  if (const LogicalTensor* table = logical_.find(name); table != nullptr && table->quantized)
    return read_weights({table->module(), table->shape[0], table->shape[1]}, rows);
  const SourceTensor& tensor = checkpoint().tensor(name);
  return checkpoint().read_floats(
      tensor, rows.scaled(tensor.shape.size() == 2 ? tensor.shape[1] : 1), cast_);
}

std::vector<float> StoredModel::read_constant(const std::string& name) const {
  const LogicalTensor& tensor = logical_.tensors().at(name);
  const FloatType stored = float_type_of(tensor.dtype).value();
  const bool is_cast = name.ends_with(kWeightSuffix) || name.ends_with("conv1d.bias");
  const FloatType type = is_cast ? cast_.value_or(stored) : stored;
  return widen(read_finite(tensor, {0, tensor.elements()}, type), type);
}

std::vector<float> StoredModel::read_table(const std::string& name, Range elements) const {
  const UnnotedReads unnoted;
  const LogicalTensor& tensor = logical_.tensors().at(name);
  const FloatType type = cast_.value_or(float_type_of(tensor.dtype).value());
  return widen(read_finite(tensor, elements, type), type);
}

std::vector<Index> StoredModel::read_integers(const TensorShape& tensor, Range allowed) const {
  const SourceTensor& source = checkpoint().tensor(tensor.name);
  const Range all{0, logical_.tensors().at(tensor.name).elements()};
  std::vector<Index> values;
  if (source.dtype == kI64) {
    values = checkpoint().read_as<Index>(source, all);
  } else {
    std::ranges::copy(checkpoint().read_as<std::int32_t>(source, all), std::back_inserter(values));
  }
  for (const Index value : values) {
    if (allowed.contains(value)) continue;
    throw InputError(source.file,
                     fmt::format("tensor '{}' holds {}, which is not from {} to {}", tensor.name,
                                 value, allowed.begin, allowed.end - 1),
                     kDamaged);
  }
  return values;
}

std::vector<float> read_dense_weights(const Checkpoint& source, const LinearSpec& linear,
                                      Range rows, std::optional<FloatType> cast) {
  const SourceTensor& tensor = source.tensor(linear.weight());
  if (!linear.transposed) return source.read_floats(tensor, rows.scaled(linear.columns), cast);
  std::vector<float> weights(rows.size() * linear.columns);
  for (Index column = 0; column < linear.columns; ++column) {
    const std::vector<float> values =
        source.read_floats(tensor, rows.shifted(column * linear.rows), cast);
    for (Index row = 0; row < rows.size(); ++row)
      weights[row * linear.columns + column] = values[row];
  }
  return weights;
}

std::vector<float> StoredModel::read_weights(const LinearSpec& linear, Range rows,
                                             QuantizedMatrix* codes) const {
  const Index before = Checkpoint::bytes_read_by_thread();
  std::vector<float> weights;
  if (const QuantizedLayout* layout = layout_of(linear.module)) {
    QuantizedMatrix stored = layout->load(checkpoint(), linear, rows);
    weights = stored.decoded();
    if (codes != nullptr) *codes = std::move(stored);
    if (cast_) weights = widen(narrow(weights, *cast_), *cast_);
    refuse_non_finite(weights, linear.module);
  } else {
    weights = read_dense_weights(checkpoint(), linear, rows, cast_);
  }
  std::atomic_ref(weight_reads_.rows) += rows.size();
  std::atomic_ref(weight_reads_.bytes) += Checkpoint::bytes_read_by_thread() - before;
  return weights;
}

void StoredModel::prefetch_weights(const LinearSpec& linear, Range rows) const {
  if (linear.transposed || !checkpoint().contains(linear.weight())) return;
  const SourceTensor& tensor = checkpoint().tensor(linear.weight());
  checkpoint().prefetch(tensor, rows.scaled(tensor.bytes() / linear.rows));
}

float StoredModel::read_scale(const std::string& name) const {
  const SourceTensor& tensor = checkpoint().tensor(name);
  const float scale = checkpoint().read_floats(tensor, {0, 1}).front();
  if (scale > 0) return scale;
  throw InputError(tensor.file, "scale '" + name + "' is not positive",
                   "compress the model again, with calibration data");
}

std::optional<ActivationQuantizer> StoredModel::input_quantizer(const LinearSpec& linear) const {
  const QuantizedLayout* layout = layout_of(linear.module);
  if (weights_only_ || layout == nullptr || !layout->inputs) return std::nullopt;
  const InputFormat& inputs = *layout->inputs;
  return inputs.quantizer(
      inputs.has_stored_scale() ? read_scale(layout->names(linear.module).input_scale) : 0);
}

std::array<std::optional<ActivationQuantizer>, 2> StoredModel::cache_quantizers(
    const BlockSpec& block) const {
  const QuantizationConfig* quantization = logical_.quantization();
  if (weights_only_ || quantization == nullptr || !quantization->kv_cache()) return {};
  const auto quantizer = [&](bool of_keys) {
    const std::optional<std::string> name = find_cache_scale(block, of_keys);
    return ActivationQuantizer{quantization->kv_cache().value(), name ? read_scale(*name) : 1};
  };
  return {quantizer(true), quantizer(false)};
}

}  // namespace shardpress
