#include "tensors/checkpoint.h"

#include <fmt/format.h>

#include <nlohmann/json.hpp>
#include <variant>

#include "base/remedies.h"
#include "base/strings.h"
#include "tensors/side_files.h"

namespace shardpress {
namespace {

namespace fs = std::filesystem;

// The first four names are in the order in which transformers looks.
constexpr std::array kUsualWeights{kSingleFileName,        kIndexName,
                                   "pytorch_model.bin",    "pytorch_model.bin.index.json",
                                   "model_state.pdparams", "model_state.pdparams.index.json"};
constexpr const char* kTurned = ", transposed";

thread_local Index thread_bytes = 0;

// A dangling link counts, so that the error names it.
bool is_present(const Path& path) {
  std::error_code error;
  return fs::exists(fs::symlink_status(path, error));
}

SourceTensor as_source(const std::string& name, const LazyTensor& tensor) {
  const auto read = [tensor](const Checkpoint& /*source*/, Range bytes) {
    const Index bits = tensor.dtype.bits;
    const Range elements{bytes.begin * 8 / bits, ceil_div(bytes.end * 8, bits)};
    Bytes whole = tensor.read(elements);
    if (std::ssize(whole) == bytes.size()) return whole;
    const auto first = whole.begin() + (bytes.begin - elements.begin * bits / 8);
    return Bytes(first, first + bytes.size());
  };
  return {{{name, tensor.dtype, tensor.shape}}, tensor.file, read, true};
}

std::vector<Path> files_named(const Fields& files_by_tensor,
                              const std::vector<std::string>& tensors, const Path& index,
                              const Path& folder) {
  std::set<std::string> names;
  for (const std::string& tensor : tensors) {
    const auto [name, is_new] = names.insert(files_by_tensor.text(tensor));
    if (!is_new) continue;
    files_by_tensor.check_limit(tensor, std::ssize(*name), limits::kNameBytes, "bytes");
    // The name decides, since in the Hugging Face cache every file is a link out of the folder.
    if (!stays_in_folder(*name)) {
      throw files_by_tensor.error(tensor, "points outside the model's folder", kCopyModelAgain);
    }
    if (std::ssize(names) <= limits::kWeightFiles) continue;
    refuse_excess(index, "'weight_map'", limits::kWeightFiles, "files", kCopyModelAgain);
  }
  std::set<Path> files;
  for (const std::string& name : names) files.insert(folder / Path(name).lexically_normal());
  return {files.begin(), files.end()};
}

// A header, the tensors of another kind of file, or what is wrong with the file.
using HeaderOrError = std::variant<SafetensorsHeader, NamedTensors, InputError>;

// Reads all headers before any is parsed, so that too many tensors are refused at little cost.
std::vector<HeaderOrError> read_headers(const Path& folder, const std::vector<Path>& files,
                                        const std::shared_ptr<LastOpenFile>& open,
                                        std::vector<std::string>& notes) {
  std::vector<HeaderOrError> headers;
  Index bytes = 0;
  Index tensors = 0;
  for (const Path& file : files) {
    try {
      if (!is_present(file)) {
        throw InputError(file, "is missing", "copy or download the file again");
      }
      const InputFile input(file);
      if (std::optional<NamedTensors> foreign = read_foreign_file(input, open, notes)) {
        tensors += std::ssize(*foreign);
        headers.emplace_back(std::move(*foreign));
      } else {
        SafetensorsHeader header(input);
        bytes += header.bytes();
        tensors += header.tensor_count();
        headers.emplace_back(std::move(header));
      }
    } catch (const InputError& error) {
      headers.emplace_back(error);
    }
    if (bytes > limits::kAllHeaderBytes) {
      refuse_excess(folder, "the size of its headers", limits::kAllHeaderBytes, "bytes",
                    kCopyModelAgain);
    }
    if (tensors > limits::kTensors) {
      refuse_excess(folder, "the checkpoint", limits::kTensors, "tensors", kCopyModelAgain);
    }
  }
  return headers;
}

// Puts several files' errors into one, with each remedy once.
InputError combine(const Path& folder, const std::vector<std::string>& errors, std::size_t files) {
  std::string causes = fmt::format("{} of its {} files of weights are bad:", errors.size(), files);
  std::set<std::string> remedies;
  for (const std::string& error : errors) {
    const auto [cause, remedy] = split_message(error);
    causes += "\n    " + cause;
    remedies.insert(remedy);
  }
  return {folder, causes, join({remedies.begin(), remedies.end()}, "; ")};
}

}  // namespace

Checkpoint::Checkpoint(const ModelLocation& location, Config config)
    : folder_(location.folder),
      is_named_file_(location.file.has_value()),
      has_config_(is_present(folder_ / kConfigName)) {
  if (!has_config_ && !location.file && is_present(folder_ / "adapter_config.json")) {
    throw InputError(folder_, "holds an adapter, and no whole model",
                     "merge it into its base model first, as PEFT's merge_and_unload does");
  }
  if (!has_config_ && (config == Config::kRequired || !location.file)) {
    throw InputError(folder_, "has no config.json",
                     "give the folder of a whole Hugging Face checkpoint");
  }
  config_ = std::make_shared<const Json>(
      has_config_ ? read_json_object(folder_ / kConfigName, kCopyModelAgain, limits::kSettings)
                  : Json::object());
  const std::optional<Path> weights = location.file ? location.file : find_weights(folder_);
  if (!weights) {
    throw InputError(
        folder_,
        fmt::format("has neither model.safetensors nor {}, nor other weights by their usual names",
                    kIndexName),
        "give the folder or the file that holds the weights, or finish downloading them");
  }
  if (weights->extension() == ".json") {
    add_indexed_files(*weights);
  } else {
    add_files({*weights});
  }
}

std::optional<Path> Checkpoint::find_weights(const Path& folder) {
  for (const char* name : kUsualWeights) {
    if (is_present(folder / name)) return folder / name;
  }
  return std::nullopt;
}

Checkpoint Checkpoint::in_memory(const Json& config, Path folder, std::set<Path> files) {
  Checkpoint checkpoint;
  checkpoint.folder_ = std::move(folder);
  checkpoint.files_ = std::move(files);
  checkpoint.has_config_ = !config.is_null();
  checkpoint.config_ = std::make_shared<const Json>(config.is_null() ? Json::object() : config);
  return checkpoint;
}

Checkpoint Checkpoint::of_files(const std::vector<Path>& files) {
  Checkpoint checkpoint = in_memory(Json());
  checkpoint.add_files(files);
  return checkpoint;
}

void Checkpoint::insert(const SourceTensor& tensor) {
  const auto [entry, added] = tensors_.try_emplace(tensor.name, tensor);
  if (added) return;
  const Path& other = entry->second.file;
  if (other == tensor.file)
    throw InputError(other, "holds tensor '" + tensor.name + "' twice", "keep only one of the two");
  throw InputError(tensor.file,
                   fmt::format("repeats tensor '{}' of {}", tensor.name, other.filename().string()),
                   kCopyModelAgain);
}

void Checkpoint::add_derived(const TensorSpec& spec, const Path& file, Derivation derive) {
  insert({{spec}, file, std::move(derive)});
}

void Checkpoint::add_lazy(const std::string& name, const LazyTensor& tensor) {
  transposes_ |= tensor.transposes;
  insert(as_source(name, tensor));
  if (tensor.turned) turned_.emplace(name + kTurned, as_source(name + kTurned, *tensor.turned));
}

void Checkpoint::add_shortcut(const std::string& name, LazyTensor& reader) const {
  reader.transposes = transposes_;
  const auto found = turned_.find(name + kTurned);
  if (found == turned_.end()) return;
  const SourceTensor& stored = found->second;
  const LazyTensor turned(stored.dtype, stored.shape, stored.file, [this, &stored](Range range) {
    return read(stored, range.scaled(stored.dtype.bits / 8));
  });
  reader.set_turned(stored.dtype == reader.dtype
                        ? turned
                        : cast(turned, float_type_of(reader.dtype).value(), name));
}

const SourceTensor* Checkpoint::find_read(const std::string& name) const {
  for (const auto* tensors : {&tensors_, &turned_}) {
    if (const auto found = tensors->find(name); found != tensors->end()) return &found->second;
  }
  return nullptr;
}

void Checkpoint::add_stored(const StoredTensor& tensor, const Path& file) {
  insert({tensor, file});
}

void Checkpoint::add_view(const std::string& name, const LazyTensor& view,
                          const SourceTensor& whole, std::optional<Index> offset) {
  SourceTensor tensor = as_source(name, view);
  tensor.is_opaque = false;
  tensor.is_in_place = offset && !whole.derive;
  tensor.offset = whole.offset + offset.value_or(0);
  insert(tensor);
}

void Checkpoint::replace_config(const Json& config) {
  config_ = std::make_shared<const Json>(config);
}

void Checkpoint::add_indexed_files(const Path& index) {
  const Json json = read_json_object(index, kCopyModelAgain);
  const Fields files_by_tensor = Fields(json, index).object("weight_map");
  const std::vector<std::string> names = files_by_tensor.keys();
  if (names.empty())
    throw InputError(index, "lists no tensors under 'weight_map'", kCopyModelAgain);
  add_files(files_named(files_by_tensor, names, index, folder_));
  for (const std::string& name : names) {
    if (contains(name)) continue;
    throw InputError(folder_ / files_by_tensor.text(name),
                     "lacks tensor '" + name + "', which the index places there", kCopyModelAgain);
  }
}

void Checkpoint::add_files(const std::vector<Path>& files) {
  std::vector<HeaderOrError> headers = read_headers(folder_, files, reading_->file, notes_);
  files_.insert(files.begin(), files.end());
  std::vector<std::string> errors;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const Path& file = files[i];
    try {
      if (const auto* error = std::get_if<InputError>(&headers[i])) throw InputError(*error);
      // Frees each header's text as soon as its tensors are listed.
      const HeaderOrError header = std::move(headers[i]);
      if (const auto* foreign = std::get_if<NamedTensors>(&header)) {
        for (const auto& [name, tensor] : *foreign) add_lazy(name, tensor);
      } else {
        for (const StoredTensor& tensor : std::get<SafetensorsHeader>(header).parse())
          add_stored(tensor, file);
      }
    } catch (const InputError& error) {
      if (files.size() == 1) throw;
      errors.emplace_back(error.what());
    }
  }
  if (!errors.empty()) throw combine(folder_, errors, files.size());
}

const SourceTensor& Checkpoint::tensor(const std::string& name) const {
  const auto found = tensors_.find(name);
  if (found != tensors_.end()) return found->second;
  throw InputError(folder_, "has no tensor '" + name + "', which config.json calls for",
                   kWrongConfig);
}

void Checkpoint::expect(const std::string& name, const std::vector<Index>& shape,
                        std::optional<DType> dtype) const {
  const SourceTensor& found = tensor(name);
  if (found.shape != shape) {
    throw InputError(found.file,
                     fmt::format("tensor '{}' has shape {}, but config.json calls for {}", name,
                                 format_shape(found.shape), format_shape(shape)),
                     kWrongConfig);
  }
  if (dtype ? found.dtype != *dtype : !float_type_of(found.dtype)) {
    throw InputError(found.file,
                     fmt::format("tensor '{}' has type {}, but config.json calls for {}", name,
                                 found.dtype.name, dtype ? dtype->name : "BF16, F16 or F32"),
                     kWrongConfig);
  }
}

Index Checkpoint::bytes_read_by_thread() { return thread_bytes; }

Bytes Checkpoint::read(const SourceTensor& tensor, Range bytes) const {
  if (tensor.derive && !tensor.is_opaque) return tensor.derive(*this, bytes);
  const Index before = thread_bytes;
  Bytes data = tensor.derive ? tensor.derive(*this, bytes) : Bytes(bytes.size());
  if (!tensor.derive && !data.empty())
    reading_->file->open(tensor.file)->read(tensor.offset + bytes.begin, data);
  if (reading_->ledger && !data.empty()) reading_->ledger->note(tensor.name, bytes.begin, data);
  reading_->bytes += bytes.size();
  thread_bytes = before + bytes.size();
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
        kDamaged);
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
  if (tensor.derive && !tensor.is_in_place) return;
  reading_->file->open(tensor.file)->prefetch(bytes.shifted(tensor.offset));
}

void refuse_one_shard(const ModelLocation& input) {
  if (!input.file) return;
  std::vector names(kUsualWeights.begin(), kUsualWeights.end());
  names.push_back(kConsolidatedIndexName);
  for (const char* name : names) {
    const Path index = input.folder / name;
    if (!index.native().ends_with(input.file->extension().native() + ".index.json") ||
        !fs::exists(index))
      continue;
    const Json json = parse_json(read_json_text(index, kCopyModelAgain), index, kCopyModelAgain);
    if (!json.is_object()) continue;  // FastDeploy's, beside a single file.
    const Fields places = Fields(json, index).object("weight_map");
    const std::vector<std::string> tensors = places.keys();
    const Index own = std::ranges::count_if(
        tensors, [&](const auto& tensor) { return places.text(tensor) == input.file->filename(); });
    if (own == 0 || own == std::ssize(tensors)) continue;
    throw InputError(*input.file, "is only one shard of a model", "give the model's folder");
  }
}

}  // namespace shardpress
