#include "io/safetensors.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <map>
#include <nlohmann/json.hpp>

#include "base/fields.h"
#include "base/json_scan.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr Index kLengthBytes = 8;
constexpr const char* kRemedy = "copy or download the file again";

std::string read_header_text(const InputFile& file) {
  const std::string start = file.first_bytes();
  refuse_placeholder(start, file.path());
  if (file.size() <= kLengthBytes) {
    throw InputError(file.path(),
                     fmt::format("has only {}, too few for a header", counted(file.size(), "byte")),
                     kRemedy);
  }
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), sizeof length);
  if (start[kLengthBytes] != '{') {
    throw InputError(file.path(), "is not a safetensors file", kRemedy);
  }
  if (length > limits::kHeaderBytes) {
    refuse_excess(file.path(), "its header", limits::kHeaderBytes, "bytes", kRemedy);
  }
  if (static_cast<Index>(length) > file.size() - kLengthBytes) {
    throw InputError(file.path(),
                     fmt::format("is truncated: expected over {} bytes, found {}",
                                 length + kLengthBytes, file.size()),
                     kRemedy);
  }
  return file.read_text({kLengthBytes, kLengthBytes + static_cast<Index>(length)});
}

Index count_tensors(std::string_view text, const std::string& file) {
  const Index keys = check_json_limits(text, limits::kJson, file, "its header", kRemedy);
  return keys - (text.find(R"("__metadata__")") == text.npos ? 0 : 1);
}

StoredTensor read_entry(const Fields& header, const std::string& name, const std::string& file) {
  if (std::ssize(name) > limits::kNameBytes) {
    refuse_excess(file, "the name " + brief(name), limits::kNameBytes, "bytes", kRemedy);
  }
  const Fields entry = header.object(name);
  const std::optional<DType> dtype = dtype_named(entry.text("dtype"));
  if (!dtype) {
    throw entry.error("dtype", "is '" + entry.text("dtype") + "', an unknown type", kRemedy);
  }
  StoredTensor tensor{{name, *dtype, entry.sizes("shape")}};
  entry.check_limit("shape", std::ssize(tensor.shape), limits::kDimensions, "dimensions");
  entry.check_limit("shape", span_of(tensor.shape), limits::kElements, "elements");
  const Index bits = dtype->bits * elements_of(tensor.shape);
  const std::vector<Index> offsets = entry.sizes("data_offsets");
  if (offsets.size() != 2 || bits % 8 != 0 || offsets[1] - offsets[0] != bits / 8) {
    throw entry.error("data_offsets", "does not match the type and shape", kRemedy);
  }
  tensor.offset = offsets[0];
  return tensor;
}

}  // namespace

SafetensorsHeader::SafetensorsHeader(const InputFile& file)
    : file_(file.path()),
      file_bytes_(file.size()),
      text_(read_header_text(file)),
      tensor_count_(count_tensors(text_, file_)) {}

std::vector<StoredTensor> SafetensorsHeader::parse() const {
  const Json json = parse_json(text_, file_, kRemedy);
  const Fields header(json, file_);
  std::vector<StoredTensor> tensors;
  for (const std::string& name : header.keys()) {
    if (name != "__metadata__") tensors.push_back(read_entry(header, name, file_));
  }
  std::ranges::stable_sort(tensors, {}, [](const StoredTensor& tensor) {
    return std::pair(tensor.offset, tensor.bytes());
  });

  const Index data_start = kLengthBytes + bytes();
  Index end = data_start;
  for (StoredTensor& tensor : tensors) {
    const bool follows = tensor.offset == end - data_start;
    tensor.offset = end;
    if (!follows || __builtin_add_overflow(end, tensor.bytes(), &end)) {
      throw InputError(file_, "tensor '" + tensor.name + "' overlaps another or follows a gap",
                       kRemedy);
    }
  }
  if (end != file_bytes_) {
    throw InputError(
        file_,
        fmt::format("{}: expected {} bytes, found {}",
                    end > file_bytes_ ? "is truncated" : "has bytes past its last tensor", end,
                    file_bytes_),
        kRemedy);
  }
  return tensors;
}

std::string make_safetensors_header(const std::vector<TensorSpec>& tensors,
                                    std::string_view framework) {
  // With thousands of tensors, a JSON tree would take longer to build than their data to write.
  std::map<std::string_view, std::string> entries;
  if (!framework.empty() || tensors.empty())
    entries["__metadata__"] = fmt::format(R"({{"format":"{}"}})", framework);
  Index offset = 0;
  for (const TensorSpec& tensor : tensors) {
    entries[tensor.name] =
        fmt::format(R"({{"data_offsets":[{},{}],"dtype":"{}","shape":[{}]}})", offset,
                    offset + tensor.bytes(), tensor.dtype.name, fmt::join(tensor.shape, ","));
    offset += tensor.bytes();
  }
  std::string text = "{";
  for (const auto& [name, entry] : entries) text += Json(name).dump() + ":" + entry + ",";
  text.back() = '}';
  text.resize(round_up(std::ssize(text), kLengthBytes), ' ');
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text;
}

bool is_stored_before(const TensorSpec& a, const TensorSpec& b) {
  return a.dtype.bits != b.dtype.bits ? a.dtype.bits > b.dtype.bits : a.name < b.name;
}

}  // namespace shardpress
