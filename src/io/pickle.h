#pragma once

// Reads a pickle as plain records. Nothing is imported or called.

#include <deque>
#include <string>
#include <vector>

#include "io/byte_cursor.h"

namespace shardpress {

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

}  // namespace shardpress
