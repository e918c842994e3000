#include "checkpoint/checkpoint.h"

#include <fmt/core.h>

#include <nlohmann/json.hpp>
#include <set>
#include <variant>

#include "base/strings.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

constexpr const char* kCopyAgain = "copy or download the model again";
constexpr const char* kMismatch = "use the config.json that belongs to these weights";

thread_local Index thread_bytes = 0;

// A dangling link counts, so that the error names it.
bool is_present(const Path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

Path find_weights(const Path& folder) {
  // In the order in which transformers looks.
  for (const char* name : {kSingleFileName, kIndexName}) {
    if (is_present(folder / name)) return folder / name;
  }
  if (is_present(folder / "pytorch_model.bin") ||
      is_present(folder / "pytorch_model.bin.index.json")) {
    throw InputError(folder, "holds PyTorch .bin weights, and only safetensors can be read",
                     "load the model in transformers and call save_pretrained on it");
  }
  throw InputError(folder, fmt::format("has neither model.safetensors nor {}", kIndexName),
                   "give the folder that holds the weights, or finish downloading them");
}

// By its name alone, since in the Hugging Face cache every file is a link out of the folder.
bool stays_inside(const std::string& name) {
  const Path file(name);
  return !file.empty() && file.is_relative() && name.find('\0') == name.npos &&
         std::none_of(file.begin(), file.end(), [](const Path& part) { return part == ".."; });
}

std::vector<Path> files_named(const Fields& files_by_tensor,
                              const std::vector<std::string>& tensors, const Path& index,
                              const Path& folder) {
  std::set<std::string> names;
  for (const std::string& tensor : tensors) {
    const auto [name, is_new] = names.insert(files_by_tensor.text(tensor));
    if (!is_new) continue;
    files_by_tensor.check_limit(tensor, std::ssize(*name), limits::kNameBytes, "bytes");
    if (!stays_inside(*name)) {
      throw files_by_tensor.error(tensor, "points outside the model's folder", kCopyAgain);
    }
    if (std::ssize(names) <= limits::kWeightFiles) continue;
    refuse_excess(index, "'weight_map'", limits::kWeightFiles, "files", kCopyAgain);
  }
  std::set<Path> files;
  for (const std::string& name : names) files.insert(folder / Path(name).lexically_normal());
  return {files.begin(), files.end()};
}

// A header, or what is wrong with its file.
using HeaderOrError = std::variant<SafetensorsHeader, InputError>;

// All before any is parsed, so that too many tensors are refused at little cost.
std::vector<HeaderOrError> read_headers(const Path& folder, const std::vector<Path>& files) {
  std::vector<HeaderOrError> headers;
  Index bytes = 0;
  Index tensors = 0;
  for (const Path& file : files) {
    try {
      if (!is_present(file)) {
        throw InputError(file, "is missing", "copy or download the file again");
      }
      SafetensorsHeader header{InputFile(file)};
      bytes += header.bytes();
      tensors += header.tensor_count();
      headers.emplace_back(std::move(header));
    } catch (const InputError& error) {
      headers.emplace_back(error);
    }
    if (bytes > limits::kAllHeaderBytes) {
      refuse_excess(folder, "the size of its headers", limits::kAllHeaderBytes, "bytes",
                    kCopyAgain);
    }
    if (tensors > limits::kTensors) {
      refuse_excess(folder, "the checkpoint", limits::kTensors, "tensors", kCopyAgain);
    }
  }
  return headers;
}

// Puts several files' errors into one, with each remedy once.
InputError combine(const Path& folder, const std::vector<std::string>& errors, std::size_t files) {
  std::string causes = fmt::format("{} of its {} files of weights are bad:", errors.size(), files);
  std::set<std::string> remedies;
  for (const std::string& error : errors) {
    const auto split = error.rfind(kRemedyLabel);
    causes += "\n    " + error.substr(0, split);
    remedies.insert(error.substr(split + kRemedyLabel.size()));
  }
  return {folder, causes, join({remedies.begin(), remedies.end()}, "; ")};
}

}  // namespace

Checkpoint::Checkpoint(const ModelLocation& location, Config config)
    : folder_(location.folder),
      is_named_file_(location.file.has_value()),
      has_config_(is_present(folder_ / kConfigName)) {
  if (!has_config_ && (config == Config::kRequired || !location.file)) {
    throw InputError(folder_, "has no config.json",
                     "give the folder of a whole Hugging Face checkpoint");
  }
  config_ = std::make_shared<const Json>(
      has_config_ ? read_json_object(folder_ / kConfigName, kCopyAgain, limits::kSettings)
                  : Json::object());
  const Path weights = location.file ? *location.file : find_weights(folder_);
  if (weights.extension() == ".json") {
    add_indexed_files(weights);
  } else {
    add_files({weights});
  }
}

Checkpoint Checkpoint::in_memory(const Json& config) {
  Checkpoint checkpoint;
  checkpoint.has_config_ = !config.is_null();
  checkpoint.config_ = std::make_shared<const Json>(config.is_null() ? Json::object() : config);
  return checkpoint;
}

Checkpoint Checkpoint::of_files(const std::vector<Path>& files) {
  Checkpoint checkpoint = in_memory(Json());
  checkpoint.add_files(files);
  return checkpoint;
}

void Checkpoint::add_derived(const TensorSpec& spec, const Path& file, Derivation derive) {
  if (tensors_.try_emplace(spec.name, SourceTensor{{spec}, file, std::move(derive)}).second) return;
  throw InputError(file, "holds tensor '" + spec.name + "' twice", "keep only one of the two");
}

void Checkpoint::add_view(const TensorSpec& spec, const SourceTensor& whole, Index offset) {
  add_derived(spec, whole.file, nullptr);
  tensors_.at(spec.name).offset = whole.offset + offset;
}

void Checkpoint::add_indexed_files(const Path& index) {
  const Json json = read_json_object(index, kCopyAgain);
  const Fields files_by_tensor = Fields(json, index).object("weight_map");
  const std::vector<std::string> names = files_by_tensor.keys();
  if (names.empty()) throw InputError(index, "lists no tensors under 'weight_map'", kCopyAgain);
  add_files(files_named(files_by_tensor, names, index, folder_));
  for (const std::string& name : names) {
    if (contains(name)) continue;
    throw InputError(folder_ / files_by_tensor.text(name),
                     "lacks tensor '" + name + "', which the index places there", kCopyAgain);
  }
}

void Checkpoint::add_files(const std::vector<Path>& files) {
  std::vector<HeaderOrError> headers = read_headers(folder_, files);
  std::vector<std::string> errors;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const Path& file = files[i];
    try {
      if (const auto* error = std::get_if<InputError>(&headers[i])) throw InputError(*error);
      // Its text goes as its tensors come.
      const SafetensorsHeader header = std::get<SafetensorsHeader>(std::move(headers[i]));
      for (const StoredTensor& tensor : header.parse()) {
        const auto [entry, added] = tensors_.try_emplace(tensor.name, SourceTensor{tensor, file});
        if (added) continue;
        throw InputError(file,
                         fmt::format("repeats tensor '{}' of {}", tensor.name,
                                     entry->second.file.filename().string()),
                         kCopyAgain);
      }
    } catch (const InputError& error) {
      if (files.size() == 1) throw;
      errors.emplace_back(error.what());
    }
  }
  if (!errors.empty()) throw combine(folder_, errors, files.size());
}

Index Checkpoint::tensor_bytes() const {
  Index bytes = 0;
  for (const auto& [name, tensor] : tensors_) bytes += tensor.bytes();
  return bytes;
}

const SourceTensor& Checkpoint::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return found->second;
  throw InputError(folder_, "has no tensor '" + name + "', which config.json calls for", kMismatch);
}

void Checkpoint::expect(const std::string& name, const std::vector<Index>& shape,
                        std::optional<DType> dtype) const {
  const SourceTensor& found = tensor(name);
  if (found.shape != shape) {
    throw InputError(found.file,
                     fmt::format("tensor '{}' has shape {}, but config.json calls for {}", name,
                                 format_shape(found.shape), format_shape(shape)),
                     kMismatch);
  }
  if (dtype ? found.dtype != *dtype : !float_type_of(found.dtype)) {
    throw InputError(found.file,
                     fmt::format("tensor '{}' has type {}, but config.json calls for {}", name,
                                 found.dtype.name, dtype ? dtype->name : "BF16, F16 or F32"),
                     kMismatch);
  }
}

std::shared_ptr<const InputFile> Checkpoint::open(const Path& file) const {
  const std::scoped_lock lock(reading_->mutex);
  std::shared_ptr<const InputFile>& last = reading_->file;
  if (!last || last->path() != file) last = std::make_shared<const InputFile>(file);
  return last;
}

Index Checkpoint::bytes_read_by_thread() { return thread_bytes; }

Bytes Checkpoint::read(const SourceTensor& tensor, Range bytes) const {
  if (tensor.derive) return tensor.derive(*this, bytes);
  Bytes data(bytes.size());
  if (!data.empty()) open(tensor.file)->read(tensor.offset + bytes.begin, data);
  if (reading_->ledger && !data.empty()) reading_->ledger->note(tensor.name, bytes.begin, data);
  reading_->bytes += bytes.size();
  thread_bytes += bytes.size();
  return data;
}

std::vector<float> Checkpoint::read_floats(const SourceTensor& tensor, Range elements,
                                           std::optional<FloatType> cast) const {
  const FloatType stored = float_type_of(tensor.dtype).value();
  std::vector<float> values = widen(read(tensor, elements.scaled(tensor.dtype.bits / 8)), stored);
  if (const auto bad = first_non_finite(values)) {
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' holds {} at element {}", tensor.name,
                    std::isnan(values[*bad]) ? "NaN" : "infinity", elements.begin + *bad),
        "the checkpoint is damaged; repair it, or get an intact copy");
  }
  if (!cast || *cast == stored) return values;
  values = widen(narrow(values, *cast), *cast);
  if (first_non_finite(values)) {
    throw InputError(
        tensor.file,
        fmt::format("tensor '{}' holds a value too large for {}", tensor.name, torch_name(*cast)),
        "choose a wider type with --set dtype=float32");
  }
  return values;
}

void Checkpoint::prefetch(const SourceTensor& tensor, Range bytes) const {
  if (!tensor.derive) open(tensor.file)->prefetch(bytes.shifted(tensor.offset));
}

}  // namespace shardpress
