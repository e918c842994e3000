#include "data/samples/json_row.h"

#include <fmt/format.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json.h"
#include "base/json_scan.h"
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr const char* kRowForm =
    R"(each row must be one whole object, {"text": "..."}, {"input_ids": [1, 2, 3]} or )"
    R"({"messages": [{"role": "user", "content": "..."}]})";

std::string describe(const Json& value) {
  return value.is_structured() ? fmt::format("an {}", value.type_name()) : brief(value);
}

// Exported tables write null for the columns that a row lacks.
Json* field(Json& object, const char* key) {
  const auto found = object.find(key);
  return found == object.end() || found->is_null() ? nullptr : &*found;
}

// Spreadsheets keep empty rows, as rows of empty cells.
bool is_blank_row(const Json& row) {
  return std::ranges::all_of(row, [](const Json& value) {
    if (!value.is_string()) return value.empty();
    return value.get_ref<const std::string&>().find_first_not_of(" \t\n") == std::string::npos;
  });
}

bool opens_more_lines(std::string_view line) {
  const std::string_view content = line.substr(0, line.find_last_not_of(" \t\n") + 1);
  return line.ends_with('\n') && (content.ends_with('{') || content.ends_with('['));
}

class RowParser {
 public:
  RowParser(std::string place, const SampleRequest& request)
      : place_(std::move(place)), request_(request) {}

  [[nodiscard]] JsonRow parse(std::string_view line, bool is_element) const {
    Json row = parse_value(line);
    if (is_element && row.is_string()) return std::move(row.get_ref<std::string&>());
    if (is_element && row.is_array() && !row.empty() && row.front().is_object()) return RowChat{};
    if (is_element && row.is_array()) return token_ids(row, nullptr);
    if (!row.is_object()) refuse("holds " + describe(row) + ", not an object");
    if (const Json* ids = field(row, "input_ids")) {
      return token_ids(*ids, field(row, "attention_mask"));
    }
    Json* text = field(row, "text");
    if (text != nullptr && !text->is_string())
      refuse("has a `text` that is " + describe(*text) + ", not a string");
    if (text != nullptr && !text->get_ref<std::string&>().empty())
      return std::move(text->get_ref<std::string&>());
    bool is_empty = text != nullptr;
    for (const char* key : {"messages", "conversations", "conversation", "instruction", "prompt"}) {
      const Json* chat = field(row, key);
      if (chat != nullptr && !chat->empty() && !is_blank_row(row)) return RowChat{};
      is_empty |= chat != nullptr;
    }
    if (is_empty) return std::string();
    refuse_keys(row);
  }

 private:
  [[noreturn]] void refuse(const std::string& cause, const std::string& remedy = kRowForm) const {
    throw InputError(request_.data, place_ + " " + cause, remedy);
  }

  [[noreturn]] void refuse_keys(const Json& row) const {
    constexpr std::size_t kMostKeys = 8;
    std::vector<std::string> keys;
    for (auto item = row.begin(); item != row.end() && keys.size() < kMostKeys; ++item) {
      keys.push_back(brief(item.key()) + (item->is_null() ? " (null)" : ""));
    }
    refuse("has neither `text` nor `input_ids`, and is no chat" +
               (keys.empty() ? "" : "; its keys are " + join(keys, ", ")),
           std::string(kRowForm) + "; shardpress-ids --column reads another key");
  }

  [[nodiscard]] Json parse_value(std::string_view line) const {
    const Index keys = check_json_limits(line, limits::kJson, request_.data, place_,
                                         "split the row, or remove it");
    try {
      Json row = Json::parse(line);
      if (row.is_object() && std::ssize(row) < keys)
        refuse("has a key twice, and either could be meant", "keep one of the two");
      return row;
    } catch (const Json::parse_error& error) {
      // pandas and Python write NaN for what a row lacks.
      if (const std::string plain = with_non_finite_as_null(line); plain != line)
        return parse_value(plain);
      if (opens_more_lines(line)) {
        refuse("starts an object that goes on over several lines",
               "put each row on one line, as `jq -c .` does, or `jq -c '.data[]'` for rows under a "
               "key");
      }
      refuse(error.byte >= line.size()
                 ? "is not valid JSON: it ends too early"
                 : fmt::format("is not valid JSON: the fault is at or before byte {}", error.byte));
    } catch (const Json::out_of_range&) {
      refuse("holds a number that is too large");
    }
  }

  [[nodiscard]] RowIds token_ids(const Json& ids, const Json* mask) const {
    if (!ids.is_array()) refuse("has `input_ids` that are " + describe(ids) + ", not an array");
    if (mask != nullptr) check_mask(*mask, ids.size());
    Sample sample;
    sample.reserve(ids.size());
    for (std::size_t i = 0; i < ids.size(); ++i) {
      if (mask == nullptr || (*mask)[i] == 1) sample.push_back(token_id(ids[i], i));
    }
    return {std::move(sample), mask != nullptr};
  }

  void check_mask(const Json& mask, std::size_t size) const {
    const auto is_bit = [](const Json& value) { return value == 0 || value == 1; };
    if (mask.is_array() && mask.size() == size && std::all_of(mask.begin(), mask.end(), is_bit)) {
      return;
    }
    refuse("has an `attention_mask` that is not one 0 or 1 for each token id",
           "correct the mask, or remove it together with any padding");
  }

  [[nodiscard]] TokenId token_id(const Json& id, std::size_t position) const {
    if (!id.is_number_integer()) {
      refuse(fmt::format("has {} at input_ids[{}], not a whole number", describe(id), position));
    }
    if (!id.is_number_unsigned() ||
        id.get<std::uint64_t>() >= static_cast<std::uint64_t>(request_.vocabulary)) {
      refuse(fmt::format("has the token id {} at input_ids[{}], outside the model's vocabulary "
                         "(0 to {})",
                         brief(id), position, request_.vocabulary - 1),
             "make the ids with this model's own tokenizer");
    }
    return id.get<TokenId>();
  }

  std::string place_;
  const SampleRequest& request_;
};

bool is_among(char byte, std::string_view bytes) {
  return bytes.find(byte) != std::string_view::npos;
}

bool is_blank_before(const std::string& element, char byte) {
  return element.empty() && is_among(byte, " \t\n");
}

void check_length(const std::string& element, const Path& file, Index line) {
  if (std::ssize(element) <= limits::kLineBytes) return;
  refuse_excess(file, fmt::format("the element on line {}", line), limits::kLineBytes, "bytes",
                "split or remove rows this long");
}

}  // namespace

JsonRow parse_row(std::string_view text, const std::string& place, const SampleRequest& request,
                  bool is_element) {
  return RowParser(place, request).parse(text, is_element);
}

std::optional<char> ArrayReader::next_byte() {
  constexpr Index kPassageBytes = Index{64} << 10;
  if (passage_.empty()) passage_ = text_.next_passage(kPassageBytes).value_or("");
  if (passage_.empty()) return std::nullopt;
  const char byte = passage_.front();
  passage_.remove_prefix(1);
  if (byte == '\n') ++line_;
  return byte;
}

void ArrayReader::refuse(const std::string& cause) const {
  throw InputError(text_.path(), fmt::format("line {} {}", line_, cause),
                   "give one whole JSON array, or one object on each line");
}

std::optional<std::string> ArrayReader::next_element() {
  std::string element;
  JsonQuotes quotes;
  while (const std::optional<char> byte = next_byte()) {
    if (is_blank_before(element, *byte)) continue;
    if (is_closed_) refuse("goes on after the end of the JSON array");
    const char mark = quotes.enclose(*byte) ? '"' : *byte;
    if (is_among(mark, "[{") && ++depth_ == 1) continue;
    if (depth_ == 1 && is_among(mark, ",]")) {
      is_closed_ = byte == ']';
      if (!element.empty()) return element;
      if (is_closed_) continue;
      refuse("has a comma with no element before it");
    }
    if (depth_ > 1 && is_among(mark, "]}")) --depth_;
    if (element.empty()) element_line_ = line_;
    element += *byte;
    check_length(element, text_.path(), element_line_);
  }
  if (!is_closed_) refuse("is the last, and the JSON array has not ended");
  return std::nullopt;
}

}  // namespace shardpress
