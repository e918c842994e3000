#pragma once

#include <string>
#include <vector>

#include "io/pickle_opcodes.h"
#include "io/tensor_file.h"

namespace shardpress {

/// Spells a pickle out, with the opcodes of protocol 2 and no memo.
class PickleWriter {
 public:
  template <class... Opcodes>
  PickleWriter& put(Opcodes... opcodes) {
    (bytes_.push_back(static_cast<char>(opcodes)), ...);
    return *this;
  }
  PickleWriter& raw(std::string_view bytes) {
    bytes_ += bytes;
    return *this;
  }
  PickleWriter& text(std::string_view text) {
    return put(Opcode::kText4).raw(little_endian(text.size(), 4)).raw(text);
  }
  PickleWriter& global(std::string_view module, std::string_view name) {
    return put(Opcode::kGlobal).raw(module).raw("\n").raw(name).raw("\n");
  }
  PickleWriter& integer(Index value) {
    if (value == static_cast<std::int32_t>(value))
      return put(Opcode::kInt4).raw(little_endian(value, 4));
    return put(Opcode::kLong1, 8).raw(little_endian(value, 8));
  }
  PickleWriter& tuple(const std::vector<Index>& values) {
    put(Opcode::kMark);
    for (const Index value : values) integer(value);
    return put(Opcode::kTuple);
  }

  /// Hands over the bytes written since the last call.
  [[nodiscard]] std::string take() { return std::exchange(bytes_, {}); }

 private:
  std::string bytes_;
};

}  // namespace shardpress
