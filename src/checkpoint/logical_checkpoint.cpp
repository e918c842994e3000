#include "checkpoint/logical_checkpoint.h"

#include <fmt/format.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "base/remedies.h"
#include "formats/gguf/blocks.h"
#include "formats/output_format.h"
#include "models/tensor_names.h"
#include "tensors/expert_views.h"

namespace shardpress {
namespace {

constexpr Index kPieceElements = Index{1} << 20;
/// This many rows are whole bytes in any type.
constexpr Index kRowStep = 4;

// The last parts of names that only a compressed weight has.
constexpr auto kCompressedParts = std::to_array<std::string_view>(
    {"weight_packed", "weight_scale", "weight_scale_inv", "weight_global_scale", "weight_g_idx",
     "qweight", "scale_packed", "bitmask", "qzeros", "gate_up_proj_blocks", "down_proj_blocks",
     "gate_up_proj_scales", "down_proj_scales", "weight_scale_2", "pre_quant_scale"});
constexpr auto kAttentionScales =
    std::to_array<std::string_view>({"q_scale", "k_scale", "v_scale", "kv_scale"});

// Model Optimizer's affine KV cache has offsets too, and its older exports have other names.
bool is_for_attention(const std::string& name) {
  constexpr std::array kEndings{".k_proj.k_bias", ".v_proj.v_bias", ".k_proj.output_scale",
                                ".v_proj.output_scale"};
  return std::ranges::count(kAttentionScales, last_part(name)) > 0 ||
         std::ranges::any_of(kEndings, [&](const char* ending) { return name.ends_with(ending); });
}

// The modules that have a tensor whose name ends in one of the leaves.
std::set<std::string> modules_with(const Checkpoint& source,
                                   std::initializer_list<std::string_view> leaves) {
  std::set<std::string> modules;
  for (const auto& [name, tensor] : source.tensors()) {
    const std::string_view leaf = last_part(name);
    if (leaf.size() == name.size() || std::ranges::count(leaves, leaf) == 0) continue;
    modules.insert(name.substr(0, name.size() - leaf.size() - 1));
  }
  return modules;
}

Bytes read_from(const Checkpoint& source, const LogicalTensor& tensor, Range elements) {
  if (tensor.view) return tensor.view->read(elements);
  if (!tensor.quantized) {
    const Range bits = elements.scaled(tensor.dtype.bits);
    return source.read(source.tensor(tensor.name), {bits.begin / 8, bits.end / 8});
  }
  if (elements.empty()) return {};
  const LinearSpec linear{tensor.module(), tensor.shape[0], tensor.shape[1]};
  const Range rows{elements.begin / linear.columns, ceil_div(elements.end, linear.columns)};
  const std::vector<float> values = tensor.quantized->load(source, linear, rows).decoded();
  return narrow(
      std::span(values).subspan(elements.begin - rows.begin * linear.columns, elements.size()),
      float_type_of(tensor.dtype).value());
}

void check_split_count(const LogicalCheckpoint& source) {
  const Checkpoint& files = source.checkpoint();
  check_split_count(source.mixtures(), std::ssize(files.tensors()), [&](const std::string& name) {
    return files.tensor(source.tensors().at(name).stored.front()).file;
  });
}

LogicalTensor as_view(const std::string& name, const LazyTensor& view,
                      std::vector<std::string> stored) {
  LogicalTensor tensor{{name, view.dtype, view.shape}, std::move(stored)};
  tensor.view = std::make_shared<const LazyTensor>(view);
  return tensor;
}

}  // namespace

FloatType LogicalCheckpoint::model_type() const {
  return type_of_model(checkpoint_->config(), checkpoint_->tensors());
}

Index LogicalTensor::elements() const { return bytes() * 8 / dtype.bits; }

std::string LogicalTensor::module() const {
  return name.substr(0, name.size() - (name.ends_with(kWeightSuffix) ? kWeightSuffix.size() : 0));
}

std::string LogicalTensor::storage() const {
  const std::string values = quantized ? quantized->describe() : std::string(dtype.name);
  return masked ? fmt::format("{} in {}", values, name_of(masked->format)) : values;
}

Index piece_step(const std::vector<Index>& shape) {
  const bool by_rows = shape.size() == 2 && shape[1] > 0 && shape[1] <= kPieceElements;
  return by_rows ? kRowStep * shape[1] : 1;
}

std::vector<Range> pieces_of(const std::vector<Index>& shape) {
  std::vector<Range> pieces;
  for_each_piece({0, elements_of(shape)}, round_up(kPieceElements, piece_step(shape)),
                 [&](Range piece) { pieces.push_back(piece); });
  return pieces;
}

LogicalCheckpoint::LogicalCheckpoint(const std::string& model)
    : LogicalCheckpoint(
          open_checkpoint(locate_model(model), Checkpoint::Config::kOptionalForFile)) {}

LogicalCheckpoint::LogicalCheckpoint(Checkpoint checkpoint)
    : checkpoint_(std::make_unique<Checkpoint>(std::move(checkpoint))) {
  const std::optional<BitmaskFormat> sparse = read_config();
  for (const auto& [name, tensor] : checkpoint_->tensors()) {
    tensors_.emplace_hint(tensors_.end(), name, LogicalTensor{tensor, {name}, tensor.bytes()});
  }
  for (const std::string& module : modules_with(*checkpoint_, {"bitmask"})) {
    const auto format =
        checkpoint_->is_named_file() ? BitmaskLayout::guess(*checkpoint_, module) : sparse;
    if (format) add_masked(*format, module);
  }
  if (quantization_) add_all_quantized(*quantization_);
  ShapesByName floats;
  for (auto& [name, tensor] : tensors_) {
    if (quantization_ && is_for_attention(name)) tensor.scales_activations = true;
    refuse_unexplained(tensor);
    note_for_mixtures(name, tensor.dtype, tensor.shape, floats);
  }
  mixtures_ = find_fused_mixtures(checkpoint_->config(), floats);
}

std::optional<BitmaskFormat> LogicalCheckpoint::read_config() {
  constexpr const char* kKey = "quantization_config";
  const bool is_nested = nests_quantization_config(checkpoint_->config());
  const Fields owner =
      is_nested ? checkpoint_->config().object("text_config") : checkpoint_->config();
  const Fields config = owner.object(kKey);
  if (!owner.has_content(kKey)) return std::nullopt;
  const Fields sparsity = config.object("sparsity_config");
  const std::string format = sparsity.text("format", "dense");
  const std::optional<BitmaskFormat> sparse = bitmask_format_named(format);
  if (!sparse && format != "dense") {
    throw sparsity.error("format", "is '" + format + "', which cannot be read",
                         "decompress the model with the tool that made it");
  }
  const bool only_sparse = config.text("quant_method", "") == "compressed-tensors" &&
                           !config.has_content("config_groups") && !config.has("kv_cache_scheme") &&
                           !config.has_content("transform_config");
  if (!only_sparse) {
    // The masks come off first, so the quantization need not know of them.
    const Json& whole = checkpoint_->config_json();
    Json unmasked = (is_nested ? whole.at("text_config") : whole).at(kKey);
    unmasked.erase("sparsity_config");
    const Path file = checkpoint_->folder() / kConfigName;
    quantization_.emplace(
        Fields(unmasked, file, fmt::format("{}{}.", is_nested ? "text_config." : "", kKey)), file,
        model_type());
  }
  return sparse;
}

void LogicalCheckpoint::add_masked(BitmaskFormat format, const std::string& module) {
  const BitmaskLayout layout = BitmaskLayout::find(*checkpoint_, format, module);
  LogicalTensor weight{layout.weight(), layout.tensor_names()};
  weight.masked = layout;
  for (const std::string& name : weight.stored) {
    weight.stored_bytes += checkpoint_->tensor(name).bytes();
    tensors_.erase(name);
  }
  checkpoint_->add_derived(
      weight, checkpoint_->tensor(layout.mask().name).file,
      [layout](const Checkpoint& source, Range bytes) { return layout.decode(source, bytes); });
  tensors_.emplace(weight.name, weight);
}

void LogicalCheckpoint::add_all_quantized(const QuantizationConfig& config) {
  const FloatType type = model_type();
  if (config.gptq()) {
    const std::set<std::string> modules = modules_with(*checkpoint_, {"qweight"});
    for (const RepackedLayer& layer : repack_layers(*checkpoint_, *config.gptq(), modules, type))
      add_repacked(layer, type);
    return;
  }
  for (const auto& [name, tensor] : checkpoint_->tensors()) {
    if (const BlockCodec* codec = codec_in_name(name))
      add_quantized({WeightFormat::of(*codec), {}, true}, module_of(name), type);
  }
  const Fields fields = checkpoint_->config();
  if (const std::string experts = fields.text("expert_dtype", "fp8");
      experts != "fp8" && experts != "fp4") {
    throw fields.error("expert_dtype", "is '" + experts + "', which cannot be read",
                       kDecompressElsewhere);
  }
  for (const std::string& module :
       modules_with(*checkpoint_, {"weight_scale", "weight_scale_inv", "scale"})) {
    if (const std::optional<QuantizedLayout> layout = config.stored_layout(*checkpoint_, module))
      add_quantized(*layout, module, type);
  }
}

void LogicalCheckpoint::add_quantized(const QuantizedLayout& layout, const std::string& module,
                                      FloatType type) {
  const std::string name = module + std::string(kWeightSuffix);
  const std::string own =
      layout.weights.blocks != nullptr ? layout.names(module).codes : name + "_packed";
  const SourceTensor& codes = checkpoint_->tensor(checkpoint_->contains(own) ? own : name);
  if (codes.shape.size() != 2 || codes.bytes() == 0) {
    throw InputError(
        codes.file,
        fmt::format("quantized tensor '{}' has shape {}, and only matrices can be read", codes.name,
                    format_shape(codes.shape)),
        kDecompressElsewhere);
  }
  const LinearSpec linear{module, codes.shape[0] * (layout.pairs_rows() ? 2 : 1),
                          layout.columns_stored(*checkpoint_, module)};
  layout.check(*checkpoint_, linear);

  LogicalTensor weight{{name, dtype_of(type), {linear.rows, linear.columns}}};
  weight.quantized = layout;
  std::vector<std::string> parts = layout.tensor_names(*checkpoint_, module);
  const std::string input_scale = layout.names(module).input_scale;
  if (std::erase(parts, input_scale) > 0) tensors_.at(input_scale).scales_activations = true;
  replace_parts(std::move(weight), parts);
}

void LogicalCheckpoint::add_repacked(const RepackedLayer& layer, FloatType type) {
  const SourceTensor& codes = checkpoint_->tensor(layer.stored.front());
  for (const auto& [name, view] : layer.views)
    checkpoint_->add_view(name, view, codes, std::nullopt);
  checkpoint_->note_transposing();
  LogicalTensor weight{{layer.linear.weight(), dtype_of(type), layer.linear.stored_shape()}};
  weight.quantized = layer.layout;
  replace_parts(std::move(weight), layer.stored);
}

void LogicalCheckpoint::replace_parts(LogicalTensor weight, const std::vector<std::string>& parts) {
  for (const std::string& name : parts) {
    const LogicalTensor& part = tensors_.at(name);
    weight.stored.insert(weight.stored.end(), part.stored.begin(), part.stored.end());
    weight.stored_bytes += part.stored_bytes;
    if (part.masked) weight.masked = part.masked;
    tensors_.erase(name);
  }
  std::ranges::sort(weight.stored);
  if (tensors_.emplace(weight.name, weight).second) return;
  throw InputError(checkpoint_->tensor(parts.front()).file,
                   fmt::format("holds '{}' both dense and as '{}'", weight.name, parts.front()),
                   "remove the one that is stale, or copy the model again");
}

// Passing unexplained codes on as they are would make a checkpoint that looks dense and is not.
void LogicalCheckpoint::refuse_unexplained(const LogicalTensor& tensor) const {
  const bool is_codes =
      quantization_ && tensor.shape.size() >= 2 && (tensor.dtype == kI8 || tensor.dtype == kF8E4M3);
  const bool is_part = std::ranges::count(kCompressedParts, last_part(tensor.name)) > 0;
  if (!is_codes && (!is_part || !checkpoint_->has_config())) return;
  throw InputError(
      checkpoint_->tensor(tensor.name).file,
      fmt::format("tensor '{}' is part of a compressed weight, and config.json and the tensors "
                  "beside it do not say how to decode that",
                  tensor.name),
      "use the config.json that belongs to these weights, or their dense original");
}

LazyTensor LogicalCheckpoint::lazy(const LogicalTensor& tensor) const {
  if (tensor.view) return *tensor.view;
  const Path& file = checkpoint_->tensor(tensor.stored.front()).file;
  const auto read = [source = checkpoint_.get(), own = &tensor, file](Range elements) {
    Bytes bytes = read_from(*source, *own, elements);
    if (!own->quantized || all_finite(bytes, float_type_of(own->dtype).value())) return bytes;
    throw InputError(file, "'" + own->name + "' decodes to NaN or infinity", kDamaged);
  };
  LazyTensor result(tensor.dtype, tensor.shape, file, read);
  result.transposes = checkpoint_->transposes();
  return result;
}

std::vector<LogicalTensor> LogicalCheckpoint::views_of(const FusedMixture& mixture) const {
  std::vector<LogicalTensor> views;
  for (const FusedTensor& fused : mixture.stored) {
    const LogicalTensor& whole = tensors_.at(fused.name);
    for (const auto& [name, part] : split_experts(fused, lazy(whole)))
      views.push_back(as_view(name, part, whole.stored));
  }
  for (const auto& [from, to] : mixture.renames)
    views.push_back(as_view(to, lazy(tensors_.at(from)), tensors_.at(from).stored));
  for (const LogicalTensor& view : views) {
    if (!tensors_.contains(view.name)) continue;
    throw InputError(
        view.view->file,
        fmt::format("holds '{}' both by itself and in '{}'", view.name, view.stored.front()),
        "remove the one that is stale, or copy the model again");
  }
  return views;
}

LogicalTensor LogicalCheckpoint::join(const FusedTensor& fused, const LogicalTensors& parts) const {
  std::vector<LazyTensor> lazy_parts;
  std::set<std::string> stored;
  for (const std::string& name : fused.parts()) {
    // A view must point to one of the checkpoint's own, and `parts` may be a copy.
    const LogicalTensor& part = tensors_.contains(name) ? tensors_.at(name) : parts.at(name);
    lazy_parts.push_back(lazy(part));
    stored.insert(part.stored.begin(), part.stored.end());
  }
  return as_view(fused.name, fuse_experts(fused, std::move(lazy_parts)),
                 {stored.begin(), stored.end()});
}

void LogicalCheckpoint::unfuse_experts() {
  check_split_count(*this);
  for (const FusedMixture& mixture : mixtures_) {
    std::map<std::string, Index> offsets;
    for (const FusedTensor& fused : mixture.stored) {
      tensors_.at(fused.name).form = LogicalTensor::Form::kFused;
      if (!fused.transposed && !fused.interleaved) offsets.emplace(fused.name, 0);
    }
    for (const auto& [from, to] : mixture.renames)
      tensors_.at(from).form = LogicalTensor::Form::kFused;
    for (LogicalTensor& part : views_of(mixture)) {
      const std::string& whole = part.stored.front();
      std::optional<Index> offset;
      if (const auto next = offsets.find(whole); next != offsets.end())
        offset = std::exchange(next->second, next->second + part.bytes());
      checkpoint_->add_view(part.name, *part.view, checkpoint_->tensor(whole), offset);
      part.form = LogicalTensor::Form::kUnfused;
      tensors_.emplace(part.name, part);
    }
    if (!mixture.stored.empty()) continue;
    for (const FusedTensor& fused : mixture.loadable) joined_.emplace(fused.name, join(fused, {}));
  }
}

LogicalTensors LogicalCheckpoint::with_split_experts(
    const std::function<bool(const FusedMixture&)>& is_chosen) const {
  check_split_count(*this);
  LogicalTensors tensors = tensors_;
  for (const FusedMixture& mixture : mixtures_) {
    if (!is_chosen(mixture)) continue;
    for (const FusedTensor& fused : mixture.stored) tensors.erase(fused.name);
    for (const auto& [from, to] : mixture.renames) tensors.erase(from);
    for (const LogicalTensor& view : views_of(mixture)) tensors.emplace(view.name, view);
  }
  return tensors;
}

LogicalTensors LogicalCheckpoint::with_loadable_experts() const {
  const auto must_change = [](const FusedMixture& each) { return each.loadable != each.stored; };
  LogicalTensors tensors = with_split_experts(must_change);
  for (const FusedMixture& mixture : mixtures_) {
    if (!must_change(mixture)) continue;
    for (const FusedTensor& fused : mixture.loadable) {
      tensors.emplace(fused.name, join(fused, tensors));
      for (const std::string& part : fused.parts()) tensors.erase(part);
    }
  }
  return tensors;
}

const LogicalTensor* LogicalCheckpoint::find(const std::string& name) const {
  for (const LogicalTensors* tensors : {&tensors_, &joined_}) {
    if (const auto found = tensors->find(name); found != tensors->end()) return &found->second;
  }
  return nullptr;
}

ShapesByName LogicalCheckpoint::shapes() const {
  ShapesByName shapes;
  for (const auto& [name, tensor] : tensors_) {
    if (tensor.form != LogicalTensor::Form::kFused)
      shapes.emplace_hint(shapes.end(), name, tensor.shape);
  }
  return shapes;
}

Index LogicalCheckpoint::stored_bytes() const {
  Index bytes = 0;
  for (const auto& [name, tensor] : tensors_) bytes += tensor.stored_bytes;
  return bytes;
}

Bytes LogicalCheckpoint::read(const LogicalTensor& tensor, Range elements) const {
  return read_from(*checkpoint_, tensor, elements);
}

std::vector<float> LogicalCheckpoint::read_floats(const LogicalTensor& tensor,
                                                  Range elements) const {
  return widen(read(tensor, elements), float_type_of(tensor.dtype).value());
}

}  // namespace shardpress
