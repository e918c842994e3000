#include "shardpress/tensors.h"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "stream/conversion.h"
#include "stream/exported_files.h"
#include "tools/convert.h"

namespace shardpress {
namespace {

constexpr const char* kCallersTensors = "the set of tensors";

TensorSpec checked_spec(const Tensor& tensor) {
  const std::string where = "tensor '" + tensor.name + "'";
  const std::optional<DType> dtype = dtype_named(tensor.dtype);
  if (!dtype) {
    throw InputError(where, "has the unknown type '" + tensor.dtype + "'",
                     "use the name that safetensors has for it, such as BF16");
  }
  Index bits = dtype->bits;
  const bool is_size = std::ranges::none_of(tensor.shape, [&](Index extent) {
    return extent < 0 || __builtin_mul_overflow(bits, extent, &bits);
  });
  if (is_size && bits == 8 * std::ssize(tensor.bytes)) return {tensor.name, *dtype, tensor.shape};
  throw InputError(where,
                   fmt::format("has {}, which is not the size of {} {}",
                               counted(std::ssize(tensor.bytes), "byte"), tensor.dtype,
                               format_shape(tensor.shape)),
                   "correct its type, its shape or its bytes");
}

ConvertRequest request_for(const Path& output, const SaveOptions& options) {
  return {.input = kCallersTensors,
          .output = output,
          .format = options.format,
          .ignore = options.ignore,
          .max_shard_bytes = options.max_shard_bytes,
          .overwrite = options.overwrite};
}

// The result borrows `tensors`, which must outlive it.
LogicalCheckpoint view_of(std::span<const Tensor> tensors, const Json& config) {
  if (tensors.empty()) throw InputError(kCallersTensors, "is empty", "give at least one tensor");
  Checkpoint checkpoint = Checkpoint::in_memory(config);
  for (const Tensor& tensor : tensors) {
    checkpoint.add_derived(
        checked_spec(tensor), kCallersTensors, [&tensor](const Checkpoint&, Range bytes) {
          return Bytes(tensor.bytes.begin() + bytes.begin, tensor.bytes.begin() + bytes.end);
        });
  }
  return LogicalCheckpoint(std::move(checkpoint));
}

}  // namespace

void save_tensors(std::span<const Tensor> tensors, const Path& file, const SaveOptions& options) {
  if (options.format != "hf" && !bitmask_format_named(options.format)) {
    throw InputError("the format", "'" + options.format + "' is not one that a lone file can have",
                     "use one of hf, sparse-bitmask, sparse-24-bitmask");
  }
  if (!options.overwrite && std::filesystem::exists(file)) {
    throw InputError(file, "exists already", "set `overwrite` to replace it, or choose another");
  }
  const LogicalCheckpoint source = view_of(tensors, nullptr);
  const Path folder = file.has_parent_path() ? file.parent_path() : ".";
  const Cluster alone;
  Log log(true);
  Conversion conversion = plan_conversion({alone, 1, log}, request_for(file, options), source);
  const Exported exported = conversion.take_shards(std::numeric_limits<Index>::max());
  PassProgress progress(log, "writing", exported.tensor_bytes());
  write_exported_file(exported.files.front(), file, 1, progress);
  sync_folder(folder);
}

void save_model(std::span<const Tensor> tensors, const std::string& config, const Path& folder,
                const SaveOptions& options) {
  constexpr const char* kRemedy = "give the text of a config.json";
  conversion_format(options.format, "the format");
  const Json json = parse_json(config, "the config", kRemedy);
  if (!json.is_object()) throw InputError("the config", "is not a JSON object", kRemedy);
  const Cluster alone;
  Log log(true);
  convert({alone, 1, log}, request_for(folder, options), view_of(tensors, json));
}

struct TensorReader::Source : LogicalCheckpoint {
  using LogicalCheckpoint::LogicalCheckpoint;
};

TensorReader::TensorReader(const Path& path) : source_(std::make_shared<const Source>(path)) {
  for (const auto& [name, tensor] : source_->tensors()) {
    if (!tensor.scales_activations) names_.push_back(name);
  }
}

Tensor TensorReader::read(const std::string& name) const {
  const LogicalTensor* found = source_->find(name);
  if (found == nullptr) {
    throw InputError(source_->checkpoint().folder(), "has no tensor '" + name + "'",
                     "take a name from TensorReader::names");
  }
  Tensor tensor{name, std::string(found->dtype.name), found->shape};
  tensor.bytes.reserve(found->bytes());
  for (const Range piece : pieces_of(found->shape)) {
    const Bytes bytes = source_->read(*found, piece);
    tensor.bytes.insert(tensor.bytes.end(), bytes.begin(), bytes.end());
  }
  return tensor;
}

}  // namespace shardpress
