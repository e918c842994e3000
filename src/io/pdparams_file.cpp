#include "io/pdparams_file.h"

#include <fmt/format.h>

#include <map>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "io/foreign_types.h"
#include "io/pickle.h"

namespace shardpress {
namespace {

using Kind = PickleValue::Kind;

constexpr const char* kSaveWithPaddle = "load it in Paddle, and save a flat state_dict again";

// Protocol 2 has no bytes, and stores them as text. This cuts that between characters.
std::vector<FileRun> measure_text(const InputFile& file, Range stored) {
  constexpr Index kPieceBytes = 1 << 20;
  const auto is_lead = [](char byte) { return (byte & 0xC0) == 0xC0; };
  std::vector<FileRun> runs;
  while (!stored.empty()) {
    std::string text = ByteCursor(file, stored).text(std::min(stored.size(), kPieceBytes));
    if (text.size() > 1 && is_lead(text.back())) text.pop_back();
    const Range piece{stored.begin, stored.begin + std::ssize(text)};
    runs.push_back(
        {piece, std::ranges::count_if(text, [](char byte) { return (byte & 0xC0) != 0x80; })});
    stored.begin = piece.end;
  }
  return runs;
}

void check_array_size(const FoundTensor& tensor, const Path& file) {
  check_spec(tensor, file);
  Index bytes = 0;
  for (const FileRun& run : tensor.runs) bytes += run.bytes;
  if (bytes == tensor.bytes()) return;
  throw InputError(file,
                   fmt::format("is damaged: {} has {} bytes, and its shape calls for {}",
                               brief(tensor.name), bytes, tensor.bytes()),
                   kGetFileAgain);
}

FoundTensor read_array(const InputFile& file, const Pickle& pickle, const std::string& name,
                       const PickleValue& value) {
  // A tensor that was saved outside a state dict comes with its inner name.
  const PickleValue& array = value.kind == Kind::kTuple ? pickle.item(&value, 1) : value;
  if (!array.called().ends_with("multiarray _reconstruct"))
    throw InputError(file.path(), brief(name) + " is not an array", kSaveWithPaddle);
  const PickleValue& dtype = pickle.item(array.state, 2);
  const std::string& code = pickle.item(dtype.arguments, 0).text;
  const auto* type = std::ranges::find(kForeignTypes, code, &ForeignType::numpy);
  if (code.empty() || type == kForeignTypes.end() || pickle.item(dtype.state, 1).text == ">") {
    throw InputError(file.path(),
                     fmt::format("{} has the type {}, or a byte order, that cannot be read",
                                 brief(name), brief(code)),
                     kSaveWithPaddle);
  }
  FoundTensor tensor{{name, type->dtype(), pickle.counts(pickle.item(array.state, 1))}};
  const PickleValue& data = pickle.item(array.state, 4);
  tensor.runs = data.called() == "_codecs encode"
                    ? measure_text(file, pickle.item(data.arguments, 0).stored)
                    : std::vector{FileRun{data.stored}};
  check_array_size(tensor, file.path());
  if (pickle.item(array.state, 3).integer != 0 && tensor.bytes() > 0) {  // Column-major.
    tensor.strides = row_major_strides({tensor.shape.rbegin(), tensor.shape.rend()});
    std::ranges::reverse(tensor.strides);
  }
  return tensor;
}

// Protocols 2 and 3 cut large arrays into slices.
void join_slices(const Path& file, const Pickle& pickle, const PickleValue& large,
                 std::map<std::string, FoundTensor>& tensors) {
  for (std::size_t i = 0; i + 1 < large.items.size(); i += 2) {
    const PickleValue* shape = large.items[i + 1]->find("OriginShape");
    const PickleValue* slices = large.items[i + 1]->find("slices");
    if (shape == nullptr || slices == nullptr) pickle.fail("does not say how to join an array");
    FoundTensor whole{{large.items[i]->text, kU8, pickle.counts(*shape)}};
    for (const PickleValue* name : slices->items) {
      const auto slice = tensors.extract(name->text);
      if (slice.empty()) pickle.fail("lacks the slice " + brief(name->text));
      whole.dtype = slice.mapped().dtype;
      std::ranges::copy(slice.mapped().runs, std::back_inserter(whole.runs));
    }
    check_array_size(whole, file);
    tensors[whole.name] = whole;
  }
}

}  // namespace

std::vector<FoundTensor> read_pdparams_file(const InputFile& file) {
  ByteCursor cursor(file, {0, file.size()});
  const Pickle pickle(cursor);
  const PickleValue& root = pickle.root();
  if (!root.is_dict()) throw InputError(file.path(), "holds no dict of arrays", kSaveWithPaddle);
  std::map<std::string, FoundTensor> tensors;
  for (std::size_t i = 0; i + 1 < root.items.size(); i += 2) {
    const PickleValue& key = *root.items[i];
    if (key.text.empty()) pickle.fail("has a key that is no name, or is too long");
    if (key.text == "StructuredToParameterName@@" || key.text == "UnpackBigParamInfor@@") continue;
    if (tensors.contains(key.text)) pickle.fail("repeats the key " + brief(key.text));
    tensors[key.text] = read_array(file, pickle, key.text, *root.items[i + 1]);
  }
  if (const PickleValue* large = root.find("UnpackBigParamInfor@@"))
    join_slices(file.path(), pickle, *large, tensors);
  std::vector<FoundTensor> found;
  found.reserve(tensors.size());
  for (auto& [name, tensor] : tensors) found.push_back(std::move(tensor));
  return found;
}

bool pdparams_holds(DType dtype) { return !foreign_type_of(dtype).numpy.empty(); }

void write_pdparams_file(OutputFile& file, const std::vector<TensorSpec>& tensors,
                         const TensorFeed& feed) {
  using enum Opcode;
  PickleWriter pickle;
  pickle.put(kProtocol, 4, kEmptyDict);
  for (std::size_t i = 0; i < tensors.size(); ++i) {
    const TensorSpec& tensor = tensors[i];
    // NumPy 2 still reads this module's name, and NumPy 1 knows no other.
    pickle.text(tensor.name).global("numpy.core.multiarray", "_reconstruct");
    pickle.global("numpy", "ndarray").tuple({0}).put(kBytes1, 1, 'b', kTuple3, kReduce);
    pickle.put(kMark).integer(1).tuple(tensor.shape).global("numpy", "dtype");
    pickle.text(foreign_type_of(tensor.dtype).numpy);
    pickle.put(kFalse, kTrue, kTuple3, kReduce, kMark)
        .integer(3)
        .text(tensor.dtype.bits == 8 ? "|" : "<");
    pickle.put(kNone, kNone, kNone).integer(-1).integer(-1).integer(0).put(kTuple, kBuild);
    append_text(file, pickle.put(kFalse, kBytes8).raw(little_endian(tensor.bytes(), 8)).take());
    feed(i, [&](std::span<const std::byte> bytes) { file.append(bytes); });
    pickle.put(kTuple, kBuild, kSetItem);
  }
  // Without this key, paddle.load would not take it for a state dict.
  pickle.text("StructuredToParameterName@@").put(kEmptyDict);
  for (const TensorSpec& tensor : tensors) pickle.text(tensor.name).text(tensor.name).put(kSetItem);
  append_text(file, pickle.put(kSetItem, kStop).take());
}

}  // namespace shardpress
