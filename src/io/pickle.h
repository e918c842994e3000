#pragma once

// Reads and writes Python's pickles. They are read as plain records: nothing is imported or called.

#include <cstdint>
#include <deque>
#include <string>
#include <vector>

#include "io/byte_cursor.h"
#include "io/tensor_file.h"

namespace shardpress {

/// The binary opcodes of Python's pickle, protocols 2 to 5.
enum class Opcode : std::uint8_t {
  kMark = '(',
  kEmptyTuple = ')',
  kStop = '.',
  kPop = '0',
  kPopMark = '1',
  kBytes4 = 'B',
  kBytes1 = 'C',
  kFloat = 'G',
  kInt4 = 'J',
  kInt1 = 'K',
  kInt2 = 'M',
  kNone = 'N',
  kPersistent = 'Q',
  kReduce = 'R',
  kString4 = 'T',
  kString1 = 'U',
  kText4 = 'X',
  kEmptyList = ']',
  kAppend = 'a',
  kBuild = 'b',
  kGlobal = 'c',
  kAppends = 'e',
  kGet1 = 'h',
  kGet4 = 'j',
  kPut1 = 'q',
  kPut4 = 'r',
  kSetItem = 's',
  kTuple = 't',
  kSetItems = 'u',
  kEmptyDict = '}',
  kProtocol = 0x80,
  kNewObject = 0x81,
  kTuple1 = 0x85,
  kTuple2 = 0x86,
  kTuple3 = 0x87,
  kTrue = 0x88,
  kFalse = 0x89,
  kLong1 = 0x8A,
  kLong4 = 0x8B,
  kText1 = 0x8C,
  kText8 = 0x8D,
  kBytes8 = 0x8E,
  kEmptySet = 0x8F,
  kAddItems = 0x90,
  kFrozenSet = 0x91,
  kNewObjectWithKeywords = 0x92,
  kStackGlobal = 0x93,
  kMemoize = 0x94,
  kFrame = 0x95,
  kByteArray8 = 0x96,
};

struct PickleValue {
  enum class Kind : std::uint8_t {
    /// None, a float, or a very long integer.
    kOther,
    /// An integer or a boolean.
    kInteger,
    kText,
    kBytes,
    kTuple,
    /// A list or a set.
    kList,
    /// A dict, whose `items` are keys and values in turn.
    kDict,
    kGlobal,
    /// What a call would give. If it is used as a dict or a list, it has items.
    kCall,
    kPersistent,
  };

  Kind kind = Kind::kOther;
  bool has_keys = false;
  Index integer = 0;
  /// A text, unless it is too long for a name; or a global's module and name, with a space.
  std::string text;
  /// The place in the file of a text's or a byte string's content.
  Range stored;
  std::vector<const PickleValue*> items;
  const PickleValue* callee = nullptr;
  /// A call's tuple of arguments, or the value of a persistent id.
  const PickleValue* arguments = nullptr;
  const PickleValue* state = nullptr;

  /// The module and name of the global that this value calls; empty if it is no such call.
  [[nodiscard]] std::string_view called() const {
    return callee != nullptr && callee->kind == Kind::kGlobal ? std::string_view(callee->text) : "";
  }
  [[nodiscard]] bool is_dict() const { return kind == Kind::kDict || has_keys; }
  /// The value that a dict has under this key; null if there is none.
  [[nodiscard]] const PickleValue* find(std::string_view key) const;
};

/// A parsed pickle, whose values may share and contain one another. All members throw `InputError`.
class Pickle {
 public:
  /// Reads one pickle, and leaves the cursor after it.
  explicit Pickle(ByteCursor& cursor);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] const PickleValue& root() const { return *root_; }
  [[nodiscard]] const std::deque<PickleValue>& values() const { return values_; }

  /// An item of a tuple or a list. Throws if `sequence` is null or has no such item.
  [[nodiscard]] const PickleValue& item(const PickleValue* sequence, std::size_t index) const;
  /// The value as an integer, which must not be negative.
  [[nodiscard]] Index count(const PickleValue& value) const;
  /// The items of a tuple of integers, which must not be negative.
  [[nodiscard]] std::vector<Index> counts(const PickleValue& tuple) const;
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  class Machine;

  Path file_;
  std::deque<PickleValue> values_;
  const PickleValue* root_ = nullptr;
};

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
