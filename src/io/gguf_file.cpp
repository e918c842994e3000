#include "io/gguf_file.h"

#include <fmt/format.h>

#include <bit>
#include <cmath>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/unicode.h"
#include "io/byte_cursor.h"
#include "io/tensor_file.h"

namespace shardpress {

namespace {

constexpr std::string_view kGgufMagic = "GGUF";
constexpr Index kGgufVersion = 3;
constexpr Index kGgufDimensions = 4;

enum class GgufValue : std::uint8_t {
  kU8,
  kI8,
  kU16,
  kI16,
  kU32,
  kI32,
  kF32,
  kBool,
  kText,
  kList,
  kU64,
  kI64,
  kF64
};
constexpr std::array kGgufValueBytes{1, 1, 2, 2, 4, 4, 4, 1, 0, 0, 8, 8, 8};

class GgufParser {
 public:
  explicit GgufParser(const InputFile& file) : cursor_(file, {0, file.size()}) {}

  std::vector<GgufTensor> parse(Json& keys, bool with_vocabulary) {
    if (cursor_.text(std::ssize(kGgufMagic)) != kGgufMagic) damaged("is no GGUF file");
    // Version 2 differs only in having no big-endian form.
    if (const Index version = cursor_.integer(4); version != kGgufVersion && version != 2) {
      throw InputError(cursor_.file().path(),
                       fmt::format("is big-endian, or has GGUF version {}", version),
                       "use a little-endian file of version 2 or 3");
    }
    const Index tensor_count = count(limits::kTensors, "tensors");
    for (Index left = count(limits::kGgufKeys, "keys"); left > 0; --left) {
      const std::string key = name();
      Json found = member(type(), with_vocabulary || !key.starts_with("tokenizer."));
      if (!keys.emplace(key, std::move(found)).second) damaged("repeats the key " + brief(key));
    }
    std::vector<GgufTensor> tensors;
    while (std::ssize(tensors) < tensor_count) tensors.push_back(tensor());
    const Index start = round_up(cursor_.position(), alignment(keys));
    for (GgufTensor& each : tensors) each.offset += start;
    return tensors;
  }

 private:
  [[noreturn]] void damaged(const std::string& how) const {
    throw InputError(cursor_.file().path(), how, kGetFileAgain);
  }

  Index count(Index limit, const char* unit) {
    const Index found = cursor_.integer(8);
    if (found < 0 || found > limit)
      refuse_excess(cursor_.file().path(), "its header", limit, unit, kGetFileAgain);
    return found;
  }

  std::string text() {
    const Index bytes = count(limits::kGgufHeaderBytes, "bytes");
    if (cursor_.position() + bytes > limits::kGgufHeaderBytes) {
      refuse_excess(cursor_.file().path(), "its header", limits::kGgufHeaderBytes, "bytes",
                    kGetFileAgain);
    }
    std::string found = cursor_.text(bytes);
    return first_invalid_utf8(found) ? std::string() : found;
  }

  std::string name() {
    std::string found = text();
    if (found.empty() || std::ssize(found) > limits::kNameBytes)
      damaged("has a name that is empty, too long, or not UTF-8");
    return found;
  }

  GgufValue type() {
    const Index found = cursor_.integer(4);
    if (found >= std::ssize(kGgufValueBytes)) damaged(fmt::format("has a value of type {}", found));
    return static_cast<GgufValue>(found);
  }

  Json scalar(GgufValue kind) {
    using enum GgufValue;
    if (kind == kText) return text();
    if (kind == kList) damaged("has a list of lists");
    const int bytes = kGgufValueBytes.at(static_cast<std::size_t>(kind));
    const Index bits = cursor_.integer(bytes);
    if (kind == kBool) return bits != 0;
    if (kind == kF32 || kind == kF64) {
      const double number = kind == kF32 ? std::bit_cast<float>(static_cast<std::uint32_t>(bits))
                                         : std::bit_cast<double>(bits);
      return std::isfinite(number) ? Json(number) : Json();
    }
    const int spare = kind == kI8 || kind == kI16 || kind == kI32 ? 64 - 8 * bytes : 0;
    return bits << spare >> spare;
  }

  Json member(GgufValue kind, bool keeps_list) {
    if (kind != GgufValue::kList) return scalar(kind);
    const GgufValue of_items = type();
    const Index size = count(limits::kGgufValues, "values");
    values_ += size;
    if (values_ > limits::kGgufValues)
      refuse_excess(cursor_.file().path(), "its header", limits::kGgufValues, "values",
                    kGetFileAgain);
    Json list = Json::array();
    for (Index i = 0; i < size; ++i) {
      Json item = scalar(of_items);
      if (keeps_list) list.push_back(std::move(item));
    }
    return list;
  }

  GgufTensor tensor() {
    GgufTensor found{name()};
    const Index rank = cursor_.integer(4);
    if (rank < 1 || rank > kGgufDimensions)
      damaged(fmt::format("gives tensor {} {} dimensions", brief(found.name), rank));
    for (Index i = 0; i < rank; ++i) found.shape.insert(found.shape.begin(), cursor_.integer(8));
    check_spec({found.name, kU8, found.shape}, cursor_.file().path());
    found.type = static_cast<std::uint32_t>(cursor_.integer(4));
    found.offset = cursor_.integer(8);
    if (found.offset < 0 || found.offset > cursor_.file().size())
      damaged(
          fmt::format("is truncated or damaged: tensor {} lies past its end", brief(found.name)));
    return found;
  }

  [[nodiscard]] Index alignment(const Json& keys) const {
    const Json found = keys.value("general.alignment", Json(kGgufAlignment));
    if (!found.is_number_integer() || found < 1 || found > limits::kGgufAlignment)
      damaged("has a 'general.alignment' of " + brief(found));
    return found;
  }

  ByteCursor cursor_;
  Index values_ = 0;
};

void put_gguf_text(std::string& out, std::string_view text) {
  out.append(little_endian(text.size(), 8)).append(text);
}

GgufValue gguf_type_of(const Json& value, GgufValue of_integers) {
  if (value.is_array()) return GgufValue::kList;
  if (value.is_string()) return GgufValue::kText;
  if (value.is_boolean()) return GgufValue::kBool;
  return value.is_number_float() ? GgufValue::kF32 : of_integers;
}

void put_gguf_value(std::string& out, const Json& value, GgufValue kind) {
  const auto number = static_cast<std::size_t>(kind);
  if (kind == GgufValue::kText) return put_gguf_text(out, value.get_ref<const std::string&>());
  if (kind == GgufValue::kList) {
    const GgufValue of_items =
        value.empty() ? GgufValue::kText : gguf_type_of(value.front(), GgufValue::kI32);
    out += little_endian(static_cast<std::size_t>(of_items), 4) + little_endian(value.size(), 8);
    for (const Json& item : value) put_gguf_value(out, item, of_items);
    return;
  }
  const Index bits = kind == GgufValue::kF32    ? Index{bits_of(value.get<float>())}
                     : kind == GgufValue::kBool ? Index{value.get<bool>() ? 1 : 0}
                                                : value.get<Index>();
  out += little_endian(bits, kGgufValueBytes.at(number));
}

}  // namespace

bool is_gguf(const Path& file) {
  std::error_code error;
  return std::filesystem::is_regular_file(file, error) &&
         InputFile(file).first_bytes().starts_with(kGgufMagic);
}

std::vector<GgufTensor> read_gguf_header(const InputFile& file, Json& keys, bool with_vocabulary) {
  refuse_placeholder(file.first_bytes(), file.path());
  return GgufParser(file).parse(keys, with_vocabulary);
}

std::string make_gguf_header(const Json& keys, const std::vector<GgufTensor>& tensors) {
  std::string out = std::string(kGgufMagic) + little_endian(kGgufVersion, 4) +
                    little_endian(tensors.size(), 8) + little_endian(keys.size(), 8);
  const auto put_key = [&](const std::string& key, const Json& value) {
    const GgufValue kind = gguf_type_of(value, key == "split.tensors.count" ? GgufValue::kI32
                                               : key.starts_with("split.")  ? GgufValue::kU16
                                                                            : GgufValue::kU32);
    put_gguf_text(out, key);
    out += little_endian(static_cast<std::size_t>(kind), 4);
    put_gguf_value(out, value, kind);
  };
  // Some readers must know the architecture before its keys.
  for (const bool is_general : {true, false}) {
    for (const auto& each : keys.items()) {
      if (each.key().starts_with("general.") == is_general) put_key(each.key(), each.value());
    }
  }
  Index offset = 0;
  for (const GgufTensor& tensor : tensors) {
    put_gguf_text(out, tensor.name);
    out += little_endian(tensor.shape.size(), 4);
    for (std::size_t i = tensor.shape.size(); i-- > 0;) out += little_endian(tensor.shape[i], 8);
    out += little_endian(tensor.type, 4) + little_endian(offset, 8);
    offset += round_up(tensor.bytes, kGgufAlignment);
  }
  out.resize(round_up(std::ssize(out), kGgufAlignment));
  return out;
}

}  // namespace shardpress
