#include <fmt/format.h>

#include "base/remedies.h"
#include "formats/paddle/paddle.h"
#include "models/tensor_names.h"

namespace shardpress {
namespace {

constexpr const char* kUseOriginal = "use the floating-point checkpoint that it was made from";
constexpr std::string_view kCodes = ".quant_weight";

std::string without(std::string_view name, std::string_view end) {
  return std::string(name.substr(0, name.size() - end.size()));
}

bool is_ernie(const Fields& config) {
  return config.is_text("model_type") && config.text("model_type").starts_with("ernie4_5");
}

bool is_w4a8_codes(const std::string& name, DType dtype) {
  return dtype == kI8 && name.ends_with("_proj.weight") && !experts_of(name).empty();
}

// Returns the weight as [outputs, inputs], and takes its scales out of `rest`.
LazyTensor decode(const std::string& name, const LazyTensor& codes, const ModelTensors& stored,
                  TensorMap& rest) {
  const std::string stem = without(name, kCodes);
  const bool is_later = !stem.ends_with(".weight");
  const auto found = rest.extract(stem + (is_later ? ".weight_scale" : ".quant_scale"));
  const auto refuse = [&](const std::string& why) {
    return InputError(codes.file, "tensor '" + name + "' " + why, kUseOriginal);
  };
  const bool has_scales = !found.empty() && float_type_of(found.mapped().dtype) &&
                          !rest.contains(stem + ".activation_scale");
  if (!has_scales || codes.shape.size() != 2 || codes.dtype.bits != 8 || codes.bytes() == 0)
    throw refuse("is w4a8, or another packing that cannot be decoded");
  const LazyTensor& scales = found.mapped();
  if (scales.shape == std::vector{ceil_div(codes.shape[0], 128), ceil_div(codes.shape[1], 128)}) {
    const LazyTensor weight = decode_paddle({codes, scales}, PaddleType::kFp8, stored.type());
    return is_later ? transposed(weight) : weight;
  }
  if (stored.fields().text(kWeightOrderKey, "") != kWeightOrder) {
    throw InputError(
        codes.file,
        "holds integers in a GPU-specific byte order, and config.json does not say which",
        fmt::format(R"(if they are for SM75 to SM90, add "{}": "{}" to it)", kWeightOrderKey,
                    kWeightOrder));
  }
  const bool is_int8 = scales.rows() == codes.rows();
  if (scales.shape.size() != 1 || (!is_int8 && scales.rows() != 2 * codes.rows()) ||
      scales.rows() % kPaddleRowStep != 0 || codes.row_size() % kPaddleColumnStep != 0)
    throw refuse("does not fit its scales");
  return decode_paddle({codes, scales}, is_int8 ? PaddleType::kInt8 : PaddleType::kInt4,
                       stored.type());
}

// `ranks` share the heads, and repeat those of keys and values if there are too few.
void add_unfused(const std::string& paddle_name, const LazyTensor& tensor, Index ranks,
                 ModelTensors& model) {
  const std::string name =
      paddle_name.starts_with(kPaddleRoot)
          ? std::string(kHuggingFaceRoot) + paddle_name.substr(kPaddleRoot.size())
          : paddle_name;
  const std::string leaf = "." + std::string(last_part(name));
  std::vector<std::pair<const char*, Index>> parts;
  std::string stem =
      without(name, std::string_view(leaf).substr(name.size() < leaf.size() ? 1 : 0));
  if (stem.ends_with(".up_gate_proj") && !is_w4a8_codes(name, tensor.dtype)) {
    stem = without(stem, "up_gate_proj");
    parts = {{"gate_proj", 1}, {"up_proj", 1}};
  } else if (stem.ends_with(".qkv_proj")) {
    stem = without(stem, "qkv_proj");
    const Index heads = model.fields().count("num_attention_heads");
    const Index kv_heads = model.fields().count("num_key_value_heads", heads);
    const Index size = model.fields().count(
        "head_dim", std::max<Index>(model.fields().count("hidden_size") / heads, 1));
    const Index shares = tensor.rows() / size == heads + 2 * kv_heads ? 1 : ranks;
    parts = {{"q_proj", ceil_div(heads, shares)},
             {"k_proj", ceil_div(kv_heads, shares)},
             {"v_proj", ceil_div(kv_heads, shares)}};
  } else {
    return model.add(name, tensor);
  }
  Index units = 0;
  for (const auto& [part, count] : parts) units += count;
  if (tensor.shape.empty() || tensor.rows() % units != 0 || tensor.dtype.bits < 8) {
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' cannot be cut into the layers that config.json calls for",
                    paddle_name),
        kWrongConfig);
  }
  Index start = 0;
  for (const auto& [part, count] : parts) {
    model.add(fmt::format("{}{}{}", stem, part, leaf),
              rows_of(tensor, Range{start, start + count}.scaled(tensor.rows() / units)));
    start += count;
  }
}

ModelTensors unfuse(ModelTensors stored, Index ranks) {
  for (auto& [name, tensor] : stored.tensors) {
    if (tensor.dtype.name == "U16") tensor.dtype = kBF16;  // NumPy has no bfloat16.
  }
  ModelTensors model{stored.config, stored.folder, {}, stored.notes};
  TensorMap rest = stored.tensors;
  for (const auto& [name, codes] : stored.tensors) {
    if (!name.ends_with(kCodes)) continue;
    const std::string stem = without(name, kCodes);
    rest.erase(name);
    add_unfused(stem.ends_with(".weight") ? stem : stem + ".weight",
                decode(name, codes, stored, rest), ranks, model);
  }
  bool was_quantized = rest.size() < stored.tensors.size();
  if (was_quantized)
    model.notes.push_back("the quantized weights of " + stored.folder.string() +
                          " are read as floats");
  for (const auto& [name, tensor] : rest) {
    was_quantized |= is_w4a8_codes(name, tensor.dtype);
    const bool turns = is_paddle_linear(name, tensor.shape) && !is_w4a8_codes(name, tensor.dtype) &&
                       tensor.dtype.bits >= 8;
    add_unfused(name, turns ? transposed(tensor) : tensor, ranks, model);
  }
  for (const char* key :
       {"quantization_config", "weight_dtype", "act_dtype", "cachekv_dtype", "quant_type",
        "moe_quant_type", "is_quantized", "is_permuted", "use_ep", "is_mtp", kWeightOrderKey}) {
    if (was_quantized) model.config.erase(key);
  }
  return model;
}

// Prediction layers are not described, and have the shapes of their namesakes in the blocks.
std::string name_in_block(const std::string& name) {
  const std::optional<NumberedBlock> block = block_of(name);
  return block ? without_numbers(name.substr(block->prefix.size())) : name;
}

// The shapes that the ranks' parts add up to, by `name_in_block`.
std::map<std::string, std::vector<Index>> whole_shapes(const Architecture& model) {
  std::map<std::string, std::vector<Index>> shapes;
  for (const TensorShape& tensor : model.other_tensors())
    shapes.emplace(name_in_block(tensor.name), tensor.shape);
  for (const LinearSpec* linear : model.linears())
    shapes.emplace(name_in_block(linear->weight()), std::vector{linear->rows, linear->columns});
  return shapes;
}

// What is whole on a rank is taken from the first that has it.
LazyTensor merge(const std::string& name, const std::vector<LazyTensor>& parts,
                 const std::vector<Index>* whole) {
  const LazyTensor& first = parts.front();
  const Index count = std::ssize(parts);
  if (whole != nullptr ? first.shape == *whole : count == 1 || first.shape.size() < 2) return first;
  if (whole == nullptr && name.find("mtp_linear_proj") != name.npos && first.shape.size() == 2)
    return first.shape[1] == 2 * first.shape[0] ? first : stack_rows(parts);
  if (whole != nullptr && first.shape.size() == whole->size() && first.bytes() > 0 &&
      first.dtype.bits >= 8) {
    const std::size_t axis = first.shape[0] == whole->front() ? 1 : 0;
    const Index shares = whole->at(axis) / first.shape[axis];
    std::vector<LazyTensor> distinct;
    for (Index i = 0; shares > 0 && count % shares == 0 && i < count; i += count / shares)
      distinct.push_back(parts[i]);
    LazyTensor merged = distinct.empty() ? first
                        : axis == 0      ? stack_rows(distinct)
                                         : join_columns(distinct);
    if (merged.shape == *whole) return merged;
  }
  throw InputError(
      first.file,
      fmt::format("tensor '{}' has shape {}, and its {} parts do not add up to a known one", name,
                  format_shape(first.shape), count),
      "check that no rank's folder is missing, and that config.json belongs to them");
}

Path rank_folder(const Path& folder, Index rank) { return folder / fmt::format("rank{}", rank); }

std::vector<Path> files_of_rank(const Path& folder) {
  std::vector<Path> files;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    if (entry.path().extension() == ".safetensors" || entry.path().extension() == ".pdparams")
      files.push_back(entry.path());
  }
  if (files.empty())
    throw InputError(folder, "is missing, or holds no weights", "copy the checkpoint again");
  std::ranges::sort(files);
  return files;
}

Index count_rank_folders(const Path& folder) {
  Index count = 0;
  std::error_code error;
  for (const auto& entry : std::filesystem::directory_iterator(folder, error)) {
    const std::string name = entry.path().filename();
    if (name.starts_with("rank") && is_number(name.substr(4)) && entry.is_directory(error)) ++count;
  }
  return count;
}

}  // namespace

bool is_paddle_layout(const Checkpoint& stored) {
  const auto first = stored.tensors().lower_bound(std::string(kPaddleRoot));
  return first != stored.tensors().end() && first->first.starts_with(kPaddleRoot) &&
         is_ernie(stored.config());
}

bool has_paddle_ranks(const Path& folder) { return count_rank_folders(folder) > 0; }

ModelTensors read_paddle(const ModelTensors& stored) { return unfuse(stored, 1); }

ModelTensors read_paddle_ranks(const Path& folder, std::set<Path>& files) {
  const Json stored =
      read_json_object(folder / kConfigName, "copy the checkpoint again", limits::kSettings);
  ModelTensors model{stored, folder};
  const Index ranks = count_rank_folders(folder);
  std::map<std::string, std::vector<LazyTensor>> parts;
  for (Index rank = 0; rank < ranks; ++rank) {
    const std::vector<Path> own = files_of_rank(rank_folder(folder, rank));
    files.insert(own.begin(), own.end());
    const ModelTensors unfused =
        unfuse({stored, folder, tensors_of(Checkpoint::of_files(own)).tensors}, ranks);
    for (const auto& [name, tensor] : unfused.tensors) parts[name].push_back(tensor);
    if (rank > 0) continue;
    model.config = unfused.config;
    model.notes = unfused.notes;
  }
  const Architecture architecture = describe_architecture(
      model.fields(),
      {[&](const std::string& name) { return parts.contains(name); }, std::ssize(parts)});
  const auto shapes = whole_shapes(architecture);
  for (const auto& [name, own] : parts) {
    const auto whole = shapes.find(name_in_block(name));
    const bool is_known = whole != shapes.end() && !is_w4a8_codes(name, own.front().dtype);
    model.add(name, merge(name, own, is_known ? &whole->second : nullptr));
  }
  // A missing last folder shows here, as experts that no rank has.
  for (const LinearSpec* linear : architecture.linears()) {
    const std::string down =
        linear->module.substr(0, linear->module.rfind('.')) + ".down_proj.weight";
    if (!parts.contains(down) || !is_w4a8_codes(down, parts.at(down).front().dtype))
      static_cast<void>(model.at(linear->weight(), {linear->rows, linear->columns}));
  }
  return model;
}

std::string find_w4a8_codes(const Checkpoint& source) {
  if (source.config().has("quantization_config") || !is_ernie(source.config())) return {};
  for (const auto& [name, tensor] : source.tensors()) {
    if (is_w4a8_codes(name, tensor.dtype)) return name;
  }
  return {};
}

void refuse_w4a8_codes(const Checkpoint& source) {
  const std::string name = find_w4a8_codes(source);
  if (name.empty()) return;
  throw InputError(source.tensor(name).file,
                   "tensor '" + name + "' is calibrated for w4a8, and cannot be decoded",
                   "repack the model with `shardpress compress --job paddle-w4a8`");
}

}  // namespace shardpress
