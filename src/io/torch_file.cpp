#include "io/torch_file.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/strings.h"
#include "io/foreign_types.h"
#include "io/pickle.h"
#include "io/zip.h"

namespace shardpress {
namespace {

using enum Opcode;
using Kind = PickleValue::Kind;
using FindStorage = std::function<Range(const std::string& key)>;

constexpr std::string_view kZipStart = "PK\3\4";
constexpr std::string_view kLegacyNumber = "\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";
constexpr std::string_view kUntyped = "torch.storage UntypedStorage";
constexpr const char* kSaveAgain = "load it in PyTorch, and save a state_dict of plain tensors";

DType type_named(const Path& file, const PickleValue& global, std::string_view ForeignType::* key) {
  for (const ForeignType& type : kForeignTypes) {
    if (global.text == fmt::format("torch {}", type.*key)) return type.dtype();
  }
  throw InputError(file, "holds the type " + brief(global.text) + ", which cannot be read",
                   kSaveAgain);
}

// The last element that a view reaches, counted from its first. -1 if that overflows.
Index reach_of(const FoundTensor& tensor) {
  Index reach = 0;
  for (std::size_t i = 0; i < tensor.shape.size(); ++i) {
    Index step = 0;
    if (__builtin_mul_overflow(tensor.shape[i] - 1, tensor.strides[i], &step) ||
        __builtin_add_overflow(reach, step, &reach))
      return -1;
  }
  return reach;
}

bool is_row_major(const FoundTensor& tensor) {
  const std::vector<Index> wanted = row_major_strides(tensor.shape);
  for (std::size_t i = 0; i < wanted.size(); ++i) {
    if (tensor.shape[i] != 1 && tensor.strides[i] != wanted[i]) return false;
  }
  return true;
}

class StateDict {
 public:
  StateDict(Path file, const Pickle& pickle, FindStorage find_storage)
      : file_(std::move(file)), pickle_(pickle), find_storage_(std::move(find_storage)) {}

  std::vector<FoundTensor> tensors(std::vector<std::string>& notes) && {
    for (const char* key : {"state_dict", "model_state_dict", "model", "module"}) {
      const PickleValue* inner = pickle_.root().find(key);
      if (inner == nullptr || !inner->is_dict() || !found_.empty()) continue;
      visit(*inner, "", 0);
      if (!found_.empty()) note_others(*inner, key, notes);
    }
    if (found_.empty()) visit(pickle_.root(), "", 0);
    if (found_.empty()) throw InputError(file_, "holds no tensors in a dict", kSaveAgain);
    return std::move(found_);
  }

 private:
  void check(Index found, Index limit, const char* unit) const {
    if (found > limit) refuse_excess(file_, "its pickle", limit, unit, kGetFileAgain);
  }

  void note_others(const PickleValue& taken, const char* key,
                   std::vector<std::string>& notes) const {
    constexpr std::size_t kShown = 10;
    const auto& items = pickle_.root().items;
    std::vector<std::string> others;
    for (std::size_t i = 0; i + 1 < items.size() && others.size() < kShown; i += 2) {
      const PickleValue& value = *items[i + 1];
      if (&value != &taken && (value.kind == Kind::kCall || !value.items.empty()))
        others.push_back(brief(items[i]->text));
    }
    if (others.empty()) return;
    notes.push_back(fmt::format("of {}, only \"{}\" is read, and not {}", file_.string(), key,
                                join(others, ", ")));
  }

  std::string name_of(const PickleValue& key) const {
    if (key.kind == Kind::kInteger) return std::to_string(key.integer);
    if (key.kind != Kind::kText) return "?";
    check(key.stored.size(), limits::kNameBytes, "bytes in a name");
    return key.text;
  }

  void visit(const PickleValue& value, const std::string& name, Index depth) {
    check(depth, limits::kJsonDepth, "levels of nesting");
    check(++visits_, limits::kPickleValues, "values");
    check(std::ssize(name), limits::kNameBytes, "bytes in a name");
    const std::string prefix = name.empty() ? "" : name + ".";
    const std::string_view called = value.called();
    if (value.is_dict()) {
      for (std::size_t i = 0; i + 1 < value.items.size(); i += 2)
        visit(*value.items[i + 1], prefix + name_of(*value.items[i]), depth + 1);
    } else if (value.kind == Kind::kList || value.kind == Kind::kTuple) {
      for (std::size_t i = 0; i < value.items.size(); ++i)
        visit(*value.items[i], prefix + std::to_string(i), depth + 1);
    } else if (called.starts_with("torch._utils _rebuild_parameter")) {
      visit(pickle_.item(value.arguments, 0), name, depth + 1);
    } else if (called == "torch._tensor _rebuild_from_type_v2") {
      add(pickle_.item(value.arguments, 0).text, &pickle_.item(value.arguments, 2), name);
    } else if (called.starts_with("torch._utils _rebuild")) {
      add(called, value.arguments, name);
    }
  }

  void add(std::string_view builder, const PickleValue* arguments, const std::string& name) {
    const bool is_v3 = builder == "torch._utils _rebuild_tensor_v3";
    if (!is_v3 && builder != "torch._utils _rebuild_tensor_v2" &&
        builder != "torch._utils _rebuild_tensor") {
      throw InputError(
          file_, fmt::format("{} is no plain tensor, but made by {}", brief(name), brief(builder)),
          kSaveAgain);
    }
    const PickleValue* storage = pickle_.item(arguments, 0).arguments;
    FoundTensor tensor{
        {name.empty() ? "tensor" : name,
         is_v3 ? type_named(file_, pickle_.item(arguments, 6), &ForeignType::torch)
               : type_named(file_, pickle_.item(storage, 1), &ForeignType::torch_storage),
         pickle_.counts(pickle_.item(arguments, 2))}};
    check_spec(tensor, file_);
    check(std::ssize(found_) + 1, limits::kTensors, "tensors");
    check(name_bytes_ += std::ssize(name), limits::kPickleTextBytes, "bytes of names");
    if (const std::size_t flags = is_v3 ? 7 : 6; arguments->items.size() > flags)
      refuse_flags(*arguments->items[flags], name);
    tensor.strides = pickle_.counts(pickle_.item(arguments, 3));
    if (tensor.strides.size() != tensor.shape.size())
      pickle_.fail("has strides unlike their shape");
    place(tensor, find_storage_(pickle_.item(storage, 2).text),
          pickle_.count(pickle_.item(arguments, 1)));
    found_.push_back(std::move(tensor));
  }

  void refuse_flags(const PickleValue& flags, const std::string& name) const {
    for (const char* key : {"neg", "conj"}) {
      const PickleValue* flag = flags.find(key);
      if (flag == nullptr || flag->integer == 0) continue;
      throw InputError(file_, fmt::format("{} is a view with the flag '{}'", brief(name), key),
                       fmt::format("call resolve_{}() on it in PyTorch, and save it again", key));
    }
  }

  void place(FoundTensor& tensor, Range storage, Index offset) const {
    if (tensor.bytes() == 0) return tensor.strides.clear();
    const Index width = tensor.dtype.bits / 8;
    const Index reach = reach_of(tensor);
    if (reach < 0 || reach >= storage.size() / width - offset) {
      throw InputError(file_,
                       fmt::format("is damaged: {} reaches past its storage", brief(tensor.name)),
                       kGetFileAgain);
    }
    tensor.runs = {{Range{offset, offset + reach + 1}.scaled(width).shifted(storage.begin)}};
    if (is_row_major(tensor)) tensor.strides.clear();
  }

  Path file_;
  const Pickle& pickle_;
  FindStorage find_storage_;
  std::vector<FoundTensor> found_;
  Index visits_ = 0;
  Index name_bytes_ = 0;
};

[[noreturn]] void refuse_big_endian(const InputFile& file) {
  throw InputError(file.path(), "is big-endian",
                   "load it in PyTorch on this machine, and save it again");
}

std::vector<FoundTensor> read_zip(const InputFile& file, std::vector<std::string>& notes) {
  const ZipReader zip(file);
  const std::string folder = zip.first_name().substr(0, zip.first_name().find('/') + 1);
  if (zip.contains(folder + "constants.pkl")) {
    throw InputError(file.path(), "is a TorchScript program, and not a state dict",
                     "save torch.jit.load(FILE).state_dict() with torch.save");
  }
  if (!zip.contains(folder + "data.pkl"))
    throw InputError(file.path(), "is a zip archive, but not one of torch.save", "unpack it first");
  if (zip.contains(folder + "byteorder") &&
      ByteCursor(file, zip.locate(folder + "byteorder")).byte() == 'b')
    refuse_big_endian(file);
  ByteCursor cursor(file, zip.locate(folder + "data.pkl"));
  const Pickle pickle(cursor);
  return StateDict(file.path(), pickle,
                   [&](const std::string& key) { return zip.locate(folder + "data/" + key); })
      .tensors(notes);
}

// The legacy container is five pickles, and then each storage after its count of elements.
std::vector<FoundTensor> read_legacy(const InputFile& file, std::vector<std::string>& notes) {
  ByteCursor cursor(file, {0, file.size()});
  for (int i = 0; i < 3; ++i) {
    const Pickle preamble(cursor);
    const PickleValue* is_little = preamble.root().find("little_endian");
    if (is_little != nullptr && is_little->integer == 0) refuse_big_endian(file);
  }
  const Pickle pickle(cursor);
  std::map<std::string_view, Index> widths;
  for (const PickleValue& value : pickle.values()) {
    if (value.kind != Kind::kPersistent || pickle.item(value.arguments, 0).text != "storage")
      continue;
    if (!pickle.item(value.arguments, 5).items.empty())
      throw InputError(file.path(), "has views of storages, from before PyTorch 0.4", kSaveAgain);
    const PickleValue& type = pickle.item(value.arguments, 1);
    widths[pickle.item(value.arguments, 2).text] =
        type.text == kUntyped ? 1
                              : type_named(file.path(), type, &ForeignType::torch_storage).bits / 8;
  }
  const Pickle keys(cursor);
  std::map<std::string, Range> storages;
  for (const PickleValue* key : keys.root().items) {
    if (!widths.contains(key->text)) keys.fail("lists a storage that nothing uses");
    const Index count = std::clamp<Index>(cursor.integer(8), -1, limits::kElements);
    storages[key->text] = cursor.skip(count * widths.at(key->text));
  }
  return StateDict(file.path(), pickle, [&](const std::string& key) { return storages[key]; })
      .tensors(notes);
}

void describe(const TensorSpec& tensor, std::size_t key, PickleWriter& pickle) {
  const ForeignType type = foreign_type_of(tensor.dtype);
  const bool is_typed = !type.torch_storage.empty();
  pickle.text(tensor.name)
      .global("torch._utils", is_typed ? "_rebuild_tensor_v2" : "_rebuild_tensor_v3")
      .put(kMark, kMark)
      .text("storage")
      .global(is_typed ? "torch" : "torch.storage",
              is_typed ? type.torch_storage : "UntypedStorage")
      .text(std::to_string(key))
      .text("cpu")
      .integer(tensor.bytes() / (is_typed ? tensor.dtype.bits / 8 : 1))
      .put(kTuple, kPersistent)
      .integer(0)
      .tuple(tensor.shape)
      .tuple(row_major_strides(tensor.shape))
      .put(kFalse)
      .global("collections", "OrderedDict")
      .put(kEmptyTuple, kReduce);
  if (!is_typed) pickle.global("torch", type.torch);
  pickle.put(kTuple, kReduce);
}

}  // namespace

bool is_torch_file(std::string_view start) {
  return start.starts_with(kZipStart) ||
         (start.starts_with('\x80') && start.find(kLegacyNumber) != std::string_view::npos);
}

std::vector<FoundTensor> read_torch_file(const InputFile& file, std::vector<std::string>& notes) {
  return file.first_bytes().starts_with(kZipStart) ? read_zip(file, notes)
                                                   : read_legacy(file, notes);
}

std::optional<std::string_view> torch_type_name(DType dtype) {
  const std::string_view name = foreign_type_of(dtype).torch;
  return name.empty() ? std::nullopt : std::optional(name);
}

void write_torch_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                      const TensorFeed& feed) {
  PickleWriter pickle;
  pickle.put(kProtocol, 2, kEmptyDict, kMark);
  for (std::size_t i = 0; i < tensors.size(); ++i) describe(tensors[i], i, pickle);
  ZipWriter zip(file);
  zip.add("archive/data.pkl", pickle.put(kSetItems, kStop).take());
  zip.add("archive/byteorder", "little");
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    zip.add("archive/data/" + std::to_string(i), tensors[i].bytes(),
            [&](const ByteSink& sink) { feed(i, sink); });
  }
  zip.add("archive/version", "3\n");
  zip.finish();
}

}  // namespace shardpress
