#include "io/tensor_file.h"

#include <libdeflate.h>

#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/unicode.h"
#include "io/shape.h"

namespace shardpress {

bool can_name_tensor(std::string_view name) {
  return name != "__metadata__" && !first_invalid_utf8(name);
}

void check_spec(const TensorSpec& tensor, const Path& file) {
  const auto check = [&](Index found, Index limit, const char* unit) {
    if (found > limit)
      refuse_excess(file, "tensor " + brief(tensor.name), limit, unit, kGetFileAgain);
  };
  check(std::ssize(tensor.name), limits::kNameBytes, "bytes in a name");
  check(std::ssize(tensor.shape), limits::kDimensions, "dimensions");
  check(span_of(tensor.shape), limits::kElements, "elements");
  if (can_name_tensor(tensor.name)) return;
  throw InputError(file, "has a tensor named " + brief(tensor.name) + ", which no tensor may be",
                   kGetFileAgain);
}

std::string little_endian(std::uint64_t value, int bytes) {
  return {reinterpret_cast<const char*>(&value), static_cast<std::size_t>(bytes)};
}

std::uint32_t update_crc32(std::uint32_t crc, std::span<const std::byte> bytes) {
  // Unlike zlib 1.2, libdeflate uses the processor's carry-less multiplication. It takes a null
  // pointer as a request for the initial value.
  return bytes.empty() ? crc : ::libdeflate_crc32(crc, bytes.data(), bytes.size());
}

}  // namespace shardpress
