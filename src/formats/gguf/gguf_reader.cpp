#include <fmt/format.h>

#include <nlohmann/json.hpp>

#include "base/regex.h"
#include "base/strings.h"
#include "base/unicode.h"
#include "formats/gguf/blocks.h"
#include "formats/gguf/gguf.h"
#include "formats/gguf/tensor_table.h"
#include "io/gguf_file.h"
#include "io/tensor_file.h"
#include "models/tensor_names.h"

namespace shardpress {

namespace {

constexpr std::size_t kSplitEnding = std::string_view("00001-of-00002.gguf").size();

bool is_split_name(const Path& file) {
  const std::string name = file.filename();
  const std::string ending = name.substr(name.size() - std::min(name.size(), kSplitEnding + 1));
  return !first_invalid_utf8(ending) && Regex(R"(^-\d{5}-of-\d{5}\.gguf$)", name).find(ending);
}

// The split of this number among those that `file` is one of.
Path split_numbered(const Path& file, Index number) {
  std::string name = file;
  return name.replace(name.size() - kSplitEnding, 5, fmt::format("{:05}", number));
}

struct FoundInGguf {
  std::vector<Index> shape;
  /// As a matrix, whose rows are floats or blocks.
  LazyTensor data;
  const BlockCodec* codec;
};

class GgufReader {
 public:
  GgufReader(const Path& file, std::set<Path>& files) : file_(file) {
    add_file(file, keys_, files);
    const Fields keys(keys_, file);
    const Index count = keys.integer("split.count", 0);
    if (count > 1 && (!is_split_name(file) || keys.integer("split.no") != 0)) {
      throw InputError(file, fmt::format("is one of {} splits, and not named as one", count),
                       "give all their names back, such as model-00001-of-00002.gguf");
    }
    for (Index number = 1; number < count; ++number) {
      const Path split = split_numbered(file, number + 1);
      Json own = Json::object();
      add_file(split, own, files);
      if (Fields(own, split).integer("split.no") != number)
        throw InputError(split, "is another split than its name says", kGetFileAgain);
    }
  }

  [[nodiscard]] ModelTensors read() && {
    GgufDescription described{keys_, file_};
    for (const auto& [name, tensor] : left_) described.shapes.emplace(name, tensor.shape);
    if (left_.contains(kRopeFactorsName)) {
      const Index pairs = std::min(left_.at(kRopeFactorsName).shape.back(), limits::kHeadSize);
      described.rope_factors = take_floats(kRopeFactorsName, {pairs}).float_rows({0, 1});
    }
    model_.config = config_of_gguf(described);
    const Architecture architecture = describe_gguf(described, model_.config);
    check_sizes(architecture);
    const GgufArchitecture& kind = gguf_architecture_named(Fields(keys_, file_));
    for (const GgufEntry& entry : list_gguf_entries(kind, architecture, file_)) add(entry);
    refuse_unread(std::ssize(architecture.blocks));
    if (has_blocks_) model_.config["quantization_config"] = {{"quant_method", "gguf"}};
    const FloatType type = has_blocks_ ? FloatType::kF32 : model_.type();
    model_.config["dtype"] = torch_name(type);
    return std::move(model_);
  }

 private:
  void add_file(const Path& path, Json& keys, std::set<Path>& files) {
    const InputFile input(path);
    files.insert(path);
    bytes_ += input.size();
    for (const GgufTensor& tensor : read_gguf_header(input, keys)) {
      FoundInGguf found = view_of(tensor, path);
      if (tensor.offset + found.data.bytes() > input.size()) {
        throw InputError(path,
                         fmt::format("is truncated: tensor '{}' runs past its end", tensor.name),
                         kGetFileAgain);
      }
      if (!left_.emplace(tensor.name, std::move(found)).second)
        throw InputError(path, "repeats tensor '" + tensor.name + "'", kGetFileAgain);
    }
    if (std::ssize(left_) > limits::kTensors)
      refuse_excess(path, "the checkpoint", limits::kTensors, "tensors", kGetFileAgain);
  }

  [[nodiscard]] FoundInGguf view_of(const GgufTensor& tensor, const Path& path) const {
    const auto* floats = std::ranges::find(kGgufFloats, tensor.type, &GgufFloats::id);
    const auto blocks = std::ranges::find(block_codecs(), tensor.type, &BlockCodec::id);
    const BlockCodec* codec = blocks == block_codecs().end() ? nullptr : &*blocks;
    if (codec == nullptr && floats == kGgufFloats.end()) {
      throw InputError(
          path,
          fmt::format("tensor '{}' has GGUF's type {}, which cannot be read", tensor.name,
                      tensor.type),
          "use a file of floats, Q types, K types, IQ4 or MXFP4, or the original checkpoint");
    }
    const Index columns = tensor.shape.back();
    if (elements_of(tensor.shape) == 0 || (codec != nullptr && columns % codec->weights() != 0))
      throw InputError(path, "tensor '" + tensor.name + "' is empty, or ends within a block",
                       kGetFileAgain);
    const DType dtype = codec != nullptr ? kU8 : floats->dtype;
    const std::vector shape{elements_of(tensor.shape) / columns,
                            codec != nullptr ? codec->row_bytes(columns) : columns};
    const auto read = [open = open_, path, width = dtype.bits / 8,
                       offset = tensor.offset](Range range) {
      Bytes bytes(range.size() * width);
      open->open(path)->read(offset + range.begin * width, bytes);
      return bytes;
    };
    return {tensor.shape, {dtype, shape, path, read}, codec};
  }

  // Listing the entries takes memory for each row, so keys must not call for more than the file
  // has.
  void check_sizes(const Architecture& model) const {
    constexpr double kMostWeightsPerByte = 8;
    double weights = 0;
    for (const LinearSpec* linear : model.linears())
      weights += static_cast<double>(linear->rows) * static_cast<double>(linear->columns);
    if (weights > kMostWeightsPerByte * static_cast<double>(bytes_))
      throw InputError(file_, "has keys that call for larger tensors than it holds", kGetFileAgain);
  }

  FoundInGguf take(const std::string& name, const std::vector<Index>& shape) {
    auto found = left_.extract(name);
    if (found.empty())
      throw InputError(file_, "has no tensor '" + name + "', which its keys call for",
                       kGetFileAgain);
    const std::vector<Index>& own = found.mapped().shape;
    if (squeezed(own) == squeezed(shape) && own.back() == shape.back())
      return std::move(found.mapped());
    throw InputError(found.mapped().data.file,
                     fmt::format("tensor '{}' has shape {}, but the keys call for {}", name,
                                 format_shape(own), format_shape(shape)),
                     kGetFileAgain);
  }

  LazyTensor take_floats(const std::string& name, const std::vector<Index>& shape) {
    const FoundInGguf found = take(name, shape);
    return found.codec != nullptr ? decoded_blocks(*found.codec, found.data) : found.data;
  }

  void add_latent(const GgufEntry& entry) {
    const std::string prefix = module_of(entry.name);
    const Index rank = entry.shape.back();
    const Index value_rows = entry.shape.front() / entry.heads - entry.key_rows;
    LazyTensor keys = take_floats(prefix + ".attn_k_b.weight", {entry.heads, rank, entry.key_rows});
    LazyTensor values = take_floats(prefix + ".attn_v_b.weight", {entry.heads, value_rows, rank});
    if (keys.dtype != values.dtype) {
      for (LazyTensor* each : {&keys, &values}) *each = cast(*each, FloatType::kF32, entry.name);
    }
    std::vector<LazyTensor> parts;
    for (Index head = 0; head < entry.heads; ++head) {
      parts.push_back(transposed(rows_of(keys, Range{head, head + 1}.scaled(rank))));
      parts.push_back(rows_of(values, Range{head, head + 1}.scaled(value_rows)));
    }
    model_.add(entry.parts.front(), stack_rows(std::move(parts)));
  }

  void add(const GgufEntry& entry) {
    if (entry.is_latent()) return add_latent(entry);
    auto [shape, data, codec] = take(entry.name, entry.stored_shape());
    has_blocks_ |= codec != nullptr;
    if (codec != nullptr &&
        (!entry.is_matrix() || entry.columns_in_order() % codec->weights() != 0))
      data = decoded_blocks(*std::exchange(codec, nullptr), data);
    if (!entry.is_matrix()) data = revalued_for_gguf(entry, data, true);
    const Index count = std::ssize(entry.parts);
    for (Index i = 0; i < count; ++i) {
      LazyTensor part = rows_of(data, Range{i, i + 1}.scaled(data.rows() / count));
      if (codec == nullptr) part = reshaped(part, entry.shape);
      model_.add(codec != nullptr ? blocks_name(entry.parts[i], *codec) : entry.parts[i],
                 reordered_for_gguf(entry, part, true));
    }
  }

  // llama.cpp, too, passes over prediction layers. Any other tensor would change the result.
  void refuse_unread(Index blocks) {
    for (const auto& [name, tensor] : left_) {
      const std::optional<NumberedBlock> block = block_of(name);
      if (block && block->number >= blocks) continue;
      throw InputError(tensor.data.file,
                       "has tensor '" + name + "', whose part in the model is not known",
                       "give the model's original checkpoint");
    }
    if (!left_.empty()) model_.notes.emplace_back("leaving out the GGUF file's prediction layers");
  }

  Path file_;
  Index bytes_ = 0;
  std::shared_ptr<LastOpenFile> open_ = std::make_shared<LastOpenFile>();
  Json keys_ = Json::object();
  /// The tensors that have not been placed yet.
  std::map<std::string, FoundInGguf> left_;
  ModelTensors model_;
  bool has_blocks_ = false;
};

}  // namespace

std::optional<Path> find_gguf(const ModelLocation& location) {
  const auto first_split = [](const Path& file) {
    return is_split_name(file) ? split_numbered(file, 1) : file;
  };
  if (location.file) {
    const bool is_it = location.file->extension() == ".gguf" || is_gguf(*location.file);
    return is_it ? std::optional(first_split(*location.file)) : std::nullopt;
  }
  if (Checkpoint::find_weights(location.folder)) return std::nullopt;
  std::set<std::string> names;
  std::error_code ignored;
  for (const auto& entry : std::filesystem::directory_iterator(location.folder, ignored)) {
    if (entry.path().extension() == ".gguf") names.insert(first_split(entry.path()).filename());
  }
  if (names.size() <= 1)
    return names.empty() ? std::nullopt : std::optional(location.folder / *names.begin());
  throw InputError(location.folder,
                   "holds several GGUF files: " + join({names.begin(), names.end()}, ", "),
                   "give one of them");
}

ModelTensors read_gguf(const Path& file, std::set<Path>& files) {
  ModelTensors model = GgufReader(file, files).read();
  model.folder = file;
  return model;
}

}  // namespace shardpress
