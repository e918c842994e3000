#include "data/tokenizer/tokenizer_file.h"

#include <fmt/format.h>

#include <limits>
#include <nlohmann/json.hpp>

#include "base/error.h"
#include "base/json_scan.h"

namespace shardpress {
namespace {

constexpr const char* kRepair =
    "copy or download the model's tokenizer again, or give the data as token ids";
constexpr Json::number_unsigned_t kLargestId = std::numeric_limits<TokenId>::max();

/// Builds the JSON tree, but for the entries of `model.vocab` and `model.merges`.
class Loader : public Json::json_sax_t {
 public:
  explicit Loader(TokenizerFile& file) : file_(file) {}

  bool null() override { return add(nullptr); }
  bool boolean(bool value) override { return add(value); }
  bool number_integer(number_integer_t value) override { return add(value); }
  bool number_float(number_float_t value, const string_t& /*spelling*/) override {
    return add(value);
  }
  bool binary(binary_t& /*value*/) override { return false; }

  bool number_unsigned(number_unsigned_t value) override {
    if (table_ != Table::kVocabulary || value > kLargestId) return add(value);
    file_.vocabulary.insert_or_assign(key_, static_cast<TokenId>(value));
    return true;
  }

  bool string(string_t& value) override {
    if (table_ == Table::kMergePair) {
      pair_.push_back(value);
      return true;
    }
    if (table_ != Table::kMerges) return add(value);
    if (value.starts_with("#version")) return true;
    const std::size_t space = value.find(' ');
    if (space == std::string::npos || space != value.rfind(' ')) refuse_entry();
    file_.merges.push_back({value.erase(space, 1), space});
    return true;
  }

  bool key(string_t& value) override {
    key_ = value;
    return true;
  }

  bool start_object(std::size_t /*size*/) override {
    const bool is_vocabulary = is_model_key("vocab");
    const bool is_model = open_.size() == 1 && key_ == "model";
    open_.push_back(&place(Json::object()));
    if (is_model) model_ = open_.back();
    if (is_vocabulary) table_ = Table::kVocabulary;
    return true;
  }

  bool start_array(std::size_t /*size*/) override {
    if (table_ == Table::kMerges) {
      table_ = Table::kMergePair;
      pair_.clear();
      return true;
    }
    const bool is_merges = is_model_key("merges");
    open_.push_back(&place(Json::array()));
    if (is_merges) table_ = Table::kMerges;
    return true;
  }

  bool end_object() override {
    table_ = Table::kNone;
    open_.pop_back();
    return true;
  }

  bool end_array() override {
    if (table_ != Table::kMergePair) return end_object();
    if (pair_.size() != 2) refuse_entry();
    file_.merges.push_back({pair_[0] + pair_[1], pair_[0].size()});
    table_ = Table::kMerges;
    return true;
  }

  bool parse_error(std::size_t position, const std::string& /*token*/,
                   const Json::exception& /*error*/) override {
    throw InputError(file_.path, fmt::format("is not valid JSON at byte {}", position), kRepair);
  }

 private:
  enum class Table { kNone, kVocabulary, kMerges, kMergePair };

  [[nodiscard]] bool is_model_key(std::string_view name) const {
    return open_.size() == 2 && open_.back() == model_ && key_ == name;
  }

  [[noreturn]] void refuse_entry() const {
    throw InputError(file_.path,
                     table_ == Table::kVocabulary
                         ? fmt::format("model.vocab gives {} no valid id", brief(key_))
                         : fmt::format("model.merges[{}] is not two tokens", file_.merges.size()),
                     kRepair);
  }

  bool add(Json value) {
    place(std::move(value));
    return true;
  }

  Json& place(Json value) {
    if (table_ != Table::kNone) refuse_entry();
    if (open_.empty()) return *file_.tree = std::move(value);
    Json& parent = *open_.back();
    return (parent.is_array() ? parent.emplace_back() : parent[key_]) = std::move(value);
  }

  TokenizerFile& file_;
  std::vector<Json*> open_;
  const Json* model_ = nullptr;
  std::string key_;
  Table table_ = Table::kNone;
  std::vector<std::string> pair_;
};

}  // namespace

TokenizerFile::TokenizerFile(const Path& file) : path(file), tree(std::make_shared<Json>()) {
  const std::string text = read_json_text(path, kRepair);
  refuse_placeholder(text, path);
  check_json_limits(text, limits::kJson, path, "the JSON", kRepair);
  Loader loader(*this);
  Json::sax_parse(text, &loader);
}

TokenizerSetting::TokenizerSetting(const Json& value, const Path& file, std::string name)
    : value_(&value), file_(&file), name_(std::move(name)) {}

std::optional<TokenizerSetting> TokenizerSetting::find(const char* key) const {
  if (!value_->is_object()) damaged("is not an object");
  const auto found = value_->find(key);
  if (found == value_->end() || found->is_null()) return std::nullopt;
  return TokenizerSetting(*found, *file_, name_.empty() ? key : name_ + "." + key);
}

TokenizerSetting TokenizerSetting::at(const char* key) const {
  std::optional<TokenizerSetting> found = find(key);
  if (!found) damaged(fmt::format("lacks `{}`", key));
  return std::move(*found);
}

bool TokenizerSetting::flag(const char* key, bool otherwise) const {
  const std::optional<TokenizerSetting> found = find(key);
  if (!found) return otherwise;
  if (!found->value_->is_boolean()) found->damaged("is not true or false");
  return found->value_->get<bool>();
}

std::string TokenizerSetting::text(const char* key, std::string otherwise) const {
  const std::optional<TokenizerSetting> found = find(key);
  return found ? found->text() : std::move(otherwise);
}

std::string TokenizerSetting::text() const {
  if (!value_->is_string()) damaged("is not a string");
  return value_->get<std::string>();
}

double TokenizerSetting::number() const {
  if (!value_->is_number()) damaged("is not a number");
  return value_->get<double>();
}

TokenId TokenizerSetting::id() const {
  if (!value_->is_number_unsigned() || value_->get<Json::number_unsigned_t>() > kLargestId) {
    damaged("is not a token id");
  }
  return value_->get<TokenId>();
}

std::vector<TokenizerSetting> TokenizerSetting::items() const {
  if (!value_->is_array()) damaged("is not an array");
  std::vector<TokenizerSetting> result;
  for (const Json& item : *value_) {
    result.emplace_back(item, *file_, fmt::format("{}[{}]", name_, result.size()));
  }
  return result;
}

void refuse_tokenizer(const Path& file, std::string_view subject, Index limit,
                      std::string_view unit) {
  refuse_excess(file, subject, limit, unit, kRepair);
}

void TokenizerSetting::unsupported(const std::string& what) const {
  throw InputError(*file_, fmt::format("{}: {} is not supported", name_, what),
                   "tokenize the data with transformers, and give it as JSON Lines of token ids: "
                   R"({"input_ids": [...]})");
}

void TokenizerSetting::damaged(const std::string& how) const {
  throw InputError(*file_, name_.empty() ? how : name_ + " " + how, kRepair);
}

}  // namespace shardpress
