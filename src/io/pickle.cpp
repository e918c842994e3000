#include "io/pickle.h"

#include <fmt/format.h>

#include "base/error.h"
#include "base/limits.h"

namespace shardpress {

class Pickle::Machine {
 public:
  Machine(Pickle& pickle, ByteCursor& cursor) : pickle_(pickle), cursor_(cursor) {}

  const PickleValue* run() {
    for (Index steps = 1;; ++steps) {
      check(steps, limits::kPickleSteps, "instructions");
      const auto opcode = static_cast<Opcode>(cursor_.byte());
      if (opcode == Opcode::kStop) return pop();
      execute(opcode);
    }
  }

 private:
  using enum Opcode;
  using Kind = PickleValue::Kind;
  using Items = std::vector<const PickleValue*>;

  void execute(Opcode opcode) {
    switch (opcode) {
      // Constants.
      case kNone:
        push(Kind::kOther);
        return;
      case kFloat:
        push(Kind::kOther).stored = cursor_.skip(8);
        return;
      case kTrue:
        return push_integer(1);
      case kFalse:
        return push_integer(0);
      case kInt1:
        return push_integer(cursor_.integer(1));
      case kInt2:
        return push_integer(cursor_.integer(2));
      case kInt4:
        return push_signed(4);
      case kLong1:
        return push_signed(cursor_.integer(1));
      case kLong4:
        return push_signed(cursor_.integer(4));
      case kText1:
      case kString1:
        return push_text(1);
      case kText4:
      case kString4:
        return push_text(4);
      case kText8:
        return push_text(8);
      case kBytes1:
        return push_bytes(1);
      case kBytes4:
        return push_bytes(4);
      case kBytes8:
      case kByteArray8:
        return push_bytes(8);

      // Containers.
      case kEmptyTuple:
        push(Kind::kTuple);
        return;
      case kEmptyList:
      case kEmptySet:
        push(Kind::kList);
        return;
      case kEmptyDict:
        push(Kind::kDict);
        return;
      case kTuple1:
        return push_tuple(take(1));
      case kTuple2:
        return push_tuple(take(2));
      case kTuple3:
        return push_tuple(take(3));
      case kTuple:
      case kFrozenSet:
        return push_tuple(take_marked());
      case kAppend:
        return extend(take(1));
      case kSetItem:
        extend(take(2));
        top().has_keys = true;
        return;
      case kAppends:
      case kAddItems:
      case kSetItems:
        extend(take_marked());
        top().has_keys |= opcode == kSetItems;
        return;

      // Globals, calls and objects.
      case kGlobal: {
        const std::string module = line();
        push_global(module, line());
        return;
      }
      case kStackGlobal: {
        const Items names = take(2);
        push_global(names[0]->text, names[1]->text);
        return;
      }
      case kReduce:
      case kNewObject:
        return push_call(take(2));
      case kNewObjectWithKeywords:
        return push_call(take(3));
      case kPersistent: {
        const PickleValue* id = pop();
        push(Kind::kPersistent).arguments = id;
        return;
      }
      case kBuild: {
        const PickleValue* state = pop();
        top().state = state;
        return;
      }

      // Framing, the stack and the memo.
      case kProtocol:
        cursor_.skip(1);
        return;
      case kFrame:
        cursor_.skip(8);
        return;
      case kMark:
        return marks_.push_back(stack_.size());
      case kPop:
        pop();
        return;
      case kPopMark:
        take_marked();
        return;
      case kPut1:
        return memoize(cursor_.integer(1));
      case kPut4:
        return memoize(cursor_.integer(4));
      case kMemoize:
        return memoize(std::ssize(memo_));
      case kGet1:
        return recall(cursor_.integer(1));
      case kGet4:
        return recall(cursor_.integer(4));

      default:
        pickle_.fail(fmt::format("has the unknown instruction {:#04x} at offset {}",
                                 static_cast<int>(opcode), cursor_.position() - 1));
    }
  }

  void check(Index found, Index limit, const char* unit) const {
    if (found > limit) refuse_excess(pickle_.file_, "its pickle", limit, unit, kGetFileAgain);
  }

  PickleValue& push(Kind kind) {
    check(std::ssize(pickle_.values_) + 1, limits::kPickleValues, "values");
    stack_.push_back(&pickle_.values_.emplace_back(PickleValue{kind}));
    return *stack_.back();
  }

  void push_integer(Index value) { push(Kind::kInteger).integer = value; }

  void push_signed(Index bytes) {
    if (bytes == 0) return push_integer(0);
    if (bytes > 8) {
      push(Kind::kOther).stored = cursor_.skip(bytes);
      return;
    }
    const Index unused = 64 - 8 * bytes;
    push_integer(cursor_.integer(static_cast<int>(bytes)) << unused >> unused);
  }

  void push_bytes(int length_bytes) {
    push(Kind::kBytes).stored = cursor_.skip(cursor_.integer(length_bytes));
  }

  void push_text(int length_bytes) {
    const Index length = cursor_.integer(length_bytes);
    PickleValue& value = push(Kind::kText);
    if (length > limits::kNameBytes) {
      value.stored = cursor_.skip(length);
      return;
    }
    value.text = keep(cursor_.text(length));
    value.stored = {cursor_.position() - length, cursor_.position()};
  }

  std::string keep(std::string text) {
    check(text_bytes_ += std::ssize(text), limits::kPickleTextBytes, "bytes of names");
    return text;
  }

  std::string line() {
    std::string text;
    for (std::uint8_t next = cursor_.byte(); next != '\n'; next = cursor_.byte()) {
      text += static_cast<char>(next);
      check(std::ssize(text), limits::kNameBytes, "bytes in a name");
    }
    return text;
  }

  void push_global(const std::string& module, const std::string& name) {
    push(Kind::kGlobal).text = keep(module + " " + name);
  }

  void push_tuple(Items items) { push(Kind::kTuple).items = std::move(items); }

  void push_call(const Items& parts) {
    PickleValue& value = push(Kind::kCall);
    value.callee = parts[0];
    value.arguments = parts[1];
  }

  void extend(const Items& more) {
    Items& items = top().items;
    items.insert(items.end(), more.begin(), more.end());
  }

  void require(std::size_t count) const {
    if (stack_.size() < count + (marks_.empty() ? 0 : marks_.back()))
      pickle_.fail(fmt::format("lacks a value at offset {}", cursor_.position()));
  }

  PickleValue& top() {
    require(1);
    return *stack_.back();
  }

  Items take(std::size_t count) {
    require(count);
    Items items(stack_.end() - static_cast<Index>(count), stack_.end());
    stack_.resize(stack_.size() - count);
    return items;
  }

  const PickleValue* pop() { return take(1).front(); }

  Items take_marked() {
    if (marks_.empty()) pickle_.fail(fmt::format("lacks a mark at offset {}", cursor_.position()));
    Items items = take(stack_.size() - marks_.back());
    marks_.pop_back();
    return items;
  }

  void memoize(Index place) {
    check(place, limits::kPickleValues, "values");
    if (place >= std::ssize(memo_)) memo_.resize(place + 1);
    memo_[place] = &top();
  }

  void recall(Index place) {
    if (place >= std::ssize(memo_) || memo_[place] == nullptr)
      pickle_.fail(fmt::format("recalls an unknown value at offset {}", cursor_.position()));
    stack_.push_back(memo_[place]);
  }

  Pickle& pickle_;
  ByteCursor& cursor_;
  std::vector<PickleValue*> stack_;
  std::vector<std::size_t> marks_;
  std::vector<PickleValue*> memo_;
  Index text_bytes_ = 0;
};

const PickleValue* PickleValue::find(std::string_view key) const {
  for (std::size_t i = 0; is_dict() && i + 1 < items.size(); i += 2) {
    if (items[i]->kind == Kind::kText && items[i]->text == key) return items[i + 1];
  }
  return nullptr;
}

Pickle::Pickle(ByteCursor& cursor) : file_(cursor.file().path()) {
  root_ = Machine(*this, cursor).run();
}

const PickleValue& Pickle::item(const PickleValue* sequence, std::size_t index) const {
  if (sequence == nullptr || index >= sequence->items.size()) fail("has a tuple that is too short");
  return *sequence->items[index];
}

Index Pickle::count(const PickleValue& value) const {
  if (value.kind != PickleValue::Kind::kInteger || value.integer < 0)
    fail("has a size that is no count");
  return value.integer;
}

std::vector<Index> Pickle::counts(const PickleValue& tuple) const {
  if (tuple.kind != PickleValue::Kind::kTuple && tuple.kind != PickleValue::Kind::kList)
    fail("has a shape that is no tuple");
  if (std::ssize(tuple.items) > limits::kDimensions)
    refuse_excess(file_, "a tensor", limits::kDimensions, "dimensions", kGetFileAgain);
  std::vector<Index> all;
  all.reserve(tuple.items.size());
  for (const PickleValue* each : tuple.items) all.push_back(count(*each));
  return all;
}

void Pickle::fail(const std::string& problem) const {
  throw InputError(file_, "is damaged: its pickle " + problem, kGetFileAgain);
}

}  // namespace shardpress
