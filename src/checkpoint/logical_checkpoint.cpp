#include "checkpoint/logical_checkpoint.h"

#include <fmt/core.h>

#include <array>
#include <nlohmann/json.hpp>
#include <set>

#include "arch/tensor_names.h"
#include "base/remedies.h"
#include "checkpoint/open_checkpoint.h"

namespace shardpress {
namespace {

constexpr Index kPieceElements = Index{1} << 20;
/// This many rows are whole bytes in any type.
constexpr Index kRowStep = 4;
constexpr std::string_view kWeightSuffix = ".weight";

// The last parts of names that only a compressed weight has.
constexpr std::array<std::string_view, 8> kCompressedParts{
    "weight_packed", "weight_scale", "weight_scale_inv", "weight_global_scale",
    "weight_g_idx",  "qweight",      "scale_packed",     "bitmask"};

// Each once, even if it has several of the leaves.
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

// Before any is listed, since a few bytes of a header can call for any number.
void check_unfused_count(const Checkpoint& source) {
  Index count = std::ssize(source.tensors());
  for (const auto& [name, tensor] : source.tensors()) {
    if (tensor.shape.size() != 3) continue;
    const TensorShape first{name, {1, tensor.shape[1], tensor.shape[2]}};
    count += tensor.shape[0] * std::ssize(unfuse(source.config(), first));
    if (count <= limits::kTensors) continue;
    refuse_excess(tensor.file, "with the experts of '" + name + "', the checkpoint",
                  limits::kTensors, "tensors", kCopyModelAgain);
  }
}

}  // namespace

FloatType LogicalCheckpoint::model_type() const {
  if (const std::optional<FloatType> type = declared_type(checkpoint_.config())) return *type;
  std::pair largest{Index{0}, FloatType::kBF16};
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    if (const auto type = float_type_of(tensor.dtype)) {
      largest = std::max(largest, {tensor.bytes(), *type});
    }
  }
  return largest.second;
}

Index LogicalTensor::elements() const { return bytes() * 8 / dtype.bits; }

std::string LogicalTensor::module() const {
  return name.substr(0, name.size() - (name.ends_with(kWeightSuffix) ? kWeightSuffix.size() : 0));
}

std::string LogicalTensor::storage() const {
  const std::string values = quantized ? quantized->describe() : std::string(dtype.name);
  return masked ? fmt::format("{} in {}", values, name_of(masked->format)) : values;
}

std::vector<Range> pieces_of(const std::vector<Index>& shape) {
  const Index elements = elements_of(shape);
  if (elements == 0) return {};
  const bool by_rows = shape.size() == 2 && shape[1] <= kPieceElements;
  std::vector<Range> pieces;
  for_each_piece({0, elements}, round_up(kPieceElements, by_rows ? kRowStep * shape[1] : 1),
                 [&](Range piece) { pieces.push_back(piece); });
  return pieces;
}

LogicalCheckpoint::LogicalCheckpoint(const std::string& model)
    : LogicalCheckpoint(
          open_checkpoint(locate_model(model), Checkpoint::Config::kOptionalForFile)) {}

LogicalCheckpoint::LogicalCheckpoint(Checkpoint checkpoint) : checkpoint_(std::move(checkpoint)) {
  const std::optional<BitmaskFormat> sparse = read_config();
  for (const auto& [name, tensor] : checkpoint_.tensors()) {
    tensors_.emplace_hint(tensors_.end(), name, LogicalTensor{tensor, {name}, tensor.bytes()});
  }
  for (const std::string& module : modules_with(checkpoint_, {"bitmask"})) {
    const auto format =
        checkpoint_.is_named_file() ? BitmaskLayout::guess(checkpoint_, module) : sparse;
    if (format) add_masked(*format, module);
  }
  if (quantization_) {
    const FloatType type = model_type();
    for (const std::string& module :
         modules_with(checkpoint_, {"weight_scale", "weight_scale_inv"})) {
      add_quantized(module, type);
    }
  }
  for (auto& [name, tensor] : tensors_) {
    const std::string_view leaf = last_part(name);
    if (quantization_ && (leaf == "k_scale" || leaf == "v_scale")) tensor.scales_activations = true;
    refuse_unexplained(tensor);
  }
}

std::optional<BitmaskFormat> LogicalCheckpoint::read_config() {
  constexpr const char* kKey = "quantization_config";
  const Fields config = checkpoint_.config().object(kKey);
  if (!checkpoint_.config().has_content(kKey)) return std::nullopt;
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
    Json unmasked = checkpoint_.config_json().at(kKey);
    unmasked.erase("sparsity_config");
    const Path file = checkpoint_.folder() / kConfigName;
    quantization_.emplace(Fields(unmasked, file, std::string(kKey) + "."), file, model_type());
  }
  return sparse;
}

void LogicalCheckpoint::add_masked(BitmaskFormat format, const std::string& module) {
  const BitmaskLayout layout = BitmaskLayout::find(checkpoint_, format, module);
  LogicalTensor weight{layout.weight(), layout.tensor_names()};
  weight.masked = layout;
  for (const std::string& name : weight.stored) {
    weight.stored_bytes += checkpoint_.tensor(name).bytes();
    tensors_.erase(name);
  }
  checkpoint_.add_derived(
      weight, checkpoint_.tensor(layout.mask().name).file,
      [layout](const Checkpoint& source, Range bytes) { return layout.decode(source, bytes); });
  tensors_.emplace(weight.name, weight);
}

void LogicalCheckpoint::add_quantized(const std::string& module, FloatType type) {
  const QuantizedLayout* layout = quantization_->layout_of(module);
  if (layout == nullptr || !layout->is_stored(checkpoint_, module)) return;
  const std::string name = module + std::string(kWeightSuffix);
  const SourceTensor& codes =
      checkpoint_.tensor(checkpoint_.contains(name + "_packed") ? name + "_packed" : name);
  if (codes.shape.size() != 2 || codes.bytes() == 0) {
    throw InputError(
        codes.file,
        fmt::format("quantized tensor '{}' has shape {}, and only matrices can be read", codes.name,
                    format_shape(codes.shape)),
        "decompress the model with the tool that made it, or use its dense original");
  }
  const LinearSpec linear{module, codes.shape[0], layout->columns_stored(checkpoint_, module)};
  layout->check(checkpoint_, linear);

  LogicalTensor weight{{name, dtype_of(type), {linear.rows, linear.columns}}};
  weight.quantized = *layout;
  for (const std::string& part_name : layout->tensor_names(checkpoint_, module)) {
    LogicalTensor& part = tensors_.at(part_name);
    part.scales_activations = last_part(part_name).starts_with("input_");
    if (part.scales_activations) continue;
    weight.stored.insert(weight.stored.end(), part.stored.begin(), part.stored.end());
    weight.stored_bytes += part.stored_bytes;
    if (part.masked) weight.masked = part.masked;
    tensors_.erase(part_name);
  }
  std::ranges::sort(weight.stored);
  if (tensors_.emplace(name, weight).second) return;
  throw InputError(codes.file, fmt::format("holds '{}' both dense and as '{}'", name, codes.name),
                   "remove the one that is stale, or copy the model again");
}

// Passing these on as they are would make a checkpoint that looks dense and is not.
void LogicalCheckpoint::refuse_unexplained(const LogicalTensor& tensor) const {
  const bool is_codes =
      quantization_ && tensor.shape.size() >= 2 && (tensor.dtype == kI8 || tensor.dtype == kF8E4M3);
  const bool is_part = std::ranges::count(kCompressedParts, last_part(tensor.name)) > 0;
  if (!is_codes && (!is_part || !checkpoint_.has_config())) return;
  throw InputError(
      checkpoint_.tensor(tensor.name).file,
      fmt::format("tensor '{}' is part of a compressed weight, and config.json and the tensors "
                  "beside it do not say how to decode that",
                  tensor.name),
      "use the config.json that belongs to these weights, or their dense original");
}

void LogicalCheckpoint::unfuse_experts() {
  check_unfused_count(checkpoint_);
  const Fields config = checkpoint_.config();
  for (auto& [name, tensor] : tensors_) {
    if (!float_type_of(tensor.dtype) || tensor.quantized || tensor.masked || tensor.bytes() == 0)
      continue;
    for (const auto& [view, offset] : unfuse(config, {name, tensor.shape})) {
      const TensorSpec spec{view.name, tensor.dtype, view.shape};
      checkpoint_.add_view(spec, checkpoint_.tensor(name), offset * tensor.dtype.bits / 8);
      LogicalTensor& part = tensors_.emplace(view.name, LogicalTensor{spec, {name}}).first->second;
      part.form = LogicalTensor::Form::kUnfused;
      tensor.form = LogicalTensor::Form::kFused;
    }
  }
}

const LogicalTensor* LogicalCheckpoint::find(const std::string& name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

Index LogicalCheckpoint::stored_bytes() const {
  Index bytes = 0;
  for (const auto& [name, tensor] : tensors_) bytes += tensor.stored_bytes;
  return bytes;
}

Bytes LogicalCheckpoint::read(const LogicalTensor& tensor, Range elements) const {
  if (!tensor.quantized) {
    const Range bits = elements.scaled(tensor.dtype.bits);
    return checkpoint_.read(checkpoint_.tensor(tensor.name), {bits.begin / 8, bits.end / 8});
  }
  if (elements.empty()) return {};
  const LinearSpec linear{tensor.module(), tensor.shape[0], tensor.shape[1]};
  const Range rows{elements.begin / linear.columns, ceil_div(elements.end, linear.columns)};
  const std::vector<float> values = tensor.quantized->load(checkpoint_, linear, rows).decoded();
  return narrow(
      std::span(values).subspan(elements.begin - rows.begin * linear.columns, elements.size()),
      float_type_of(tensor.dtype).value());
}

std::vector<float> LogicalCheckpoint::read_floats(const LogicalTensor& tensor,
                                                  Range elements) const {
  return widen(read(tensor, elements), float_type_of(tensor.dtype).value());
}

}  // namespace shardpress
