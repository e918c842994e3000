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
    /// Or a boolean.
    kInteger,
    kText,
    kBytes,
    kTuple,
    /// Or a set.
    kList,
    /// Its items are keys and values in turn.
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
  /// Where text or bytes are.
  Range stored;
  std::vector<const PickleValue*> items;
  const PickleValue* callee = nullptr;
  /// A call's tuple, or a persistent id.
  const PickleValue* arguments = nullptr;
  const PickleValue* state = nullptr;

  /// The global that it calls; else empty.
  [[nodiscard]] std::string_view called() const {
    return callee != nullptr && callee->kind == Kind::kGlobal ? std::string_view(callee->text) : "";
  }
  [[nodiscard]] bool is_dict() const { return kind == Kind::kDict || has_keys; }
  /// A dict's value; null if there is none.
  [[nodiscard]] const PickleValue* find(std::string_view key) const;
};

/// Values may share and contain one another. All members throw `InputError`.
class Pickle {
 public:
  /// Leaves the cursor after the pickle.
  explicit Pickle(ByteCursor& cursor);
  Pickle(const Pickle&) = delete;
  Pickle& operator=(const Pickle&) = delete;

  [[nodiscard]] const PickleValue& root() const { return *root_; }
  [[nodiscard]] const std::deque<PickleValue>& values() const { return values_; }

  /// Of a tuple or a list, which may be null.
  [[nodiscard]] const PickleValue& item(const PickleValue* sequence, std::size_t index) const;
  /// An integer that is not negative.
  [[nodiscard]] Index count(const PickleValue& value) const;
  /// A tuple of those.
  [[nodiscard]] std::vector<Index> counts(const PickleValue& tuple) const;
  [[noreturn]] void fail(const std::string& problem) const;

 private:
  class Machine;

  Path file_;
  std::deque<PickleValue> values_;
  const PickleValue* root_ = nullptr;
};

}  // namespace shardpress
