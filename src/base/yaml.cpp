#include "base/yaml.h"

#include <fmt/format.h>
#include <yaml-cpp/emitterstyle.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <charconv>
#include <cmath>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "base/error.h"
#include "base/strings.h"
#include "base/unicode.h"

namespace shardpress {
namespace {

template <class Number>
bool read_whole(std::string_view text, Number& number) {
  const auto [end, error] = std::from_chars(text.begin(), text.end(), number);
  return error == std::errc() && end == text.end();
}

Json read_bare_scalar(const std::string& text) {
  const std::string word = lower_case(text);
  if (word == "true" || word == "yes" || word == "on") return true;
  if (word == "false" || word == "no" || word == "off") return false;
  const std::string_view digits = std::string_view(text).substr(text.starts_with('+') ? 1 : 0);
  if (std::uint64_t count = 0; read_whole(digits, count)) return count;
  if (Index integer = 0; read_whole(digits, integer)) return integer;
  if (double real = 0; read_whole(digits, real) && std::isfinite(real)) return real;
  return text;
}

/// Builds the tree from the parser's events, since the library's own would have no limits.
class YamlTree : public YAML::EventHandler {
 public:
  YamlTree(const std::string& where, const std::string& remedy, const ValueVisitor& visit)
      : where_(where), remedy_(remedy), visit_(visit) {}

  [[nodiscard]] Json take() { return std::exchange(root_, {}); }

  void OnDocumentStart(const YAML::Mark& /*mark*/) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add_scalar(mark, anchor, nullptr, "null");
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    if (first_invalid_utf8(text)) throw YAML::ParserException(mark, "it is not valid UTF-8");
    const bool is_text = tag == "!" || tag.ends_with("str");
    add_scalar(mark, anchor, is_text ? Json(text) : read_bare_scalar(text), text);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor)) throw YAML::ParserException(mark, "a value holds itself");
    const Json& value = anchors_.at(anchor);
    add_scalar(mark, YAML::NullAnchor, value, value.is_string() ? value.get<std::string>() : "");
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor, Json::array());
    if (tag.find("python/object/apply:") != tag.npos)
      levels_.back().call_arguments = tag.ends_with("builtins.getattr") ? 2 : 1;
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& /*tag*/, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, anchor, Json::object());
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Level {
    Json value;
    YAML::anchor_t anchor;
    bool has_key = false;
    /// PyYAML writes a member of an enum as a call with its value, or under Debian 12's Python as
    /// `getattr` with its class and its name. The last argument stands for the call.
    std::size_t call_arguments = 0;
  };

  [[nodiscard]] bool awaits_key() const {
    return !levels_.empty() && levels_.back().value.is_object() && !levels_.back().has_key;
  }

  // Aliases let a short text stand for a huge tree.
  void count(const Json& value, Index depth) {
    const auto check = [&](Index found, Index limit, const char* unit) {
      if (found > limit) refuse_excess(where_, "the document", limit, unit, remedy_);
    };
    check(depth, limits::kJsonDepth, "levels of nesting");
    check(++values_, limits::kSettings.values, "values");
    if (value.is_string()) bytes_ += std::ssize(value.get_ref<const std::string&>());
    check(bytes_, limits::kSettings.bytes, "bytes");
    if (!value.is_structured()) return;
    for (const auto& item : value.items()) {
      bytes_ += std::ssize(item.key());
      count(item.value(), depth + 1);
    }
  }

  void enter(const YAML::Mark& mark, const std::string& name) {
    path_.push_back(name);
    if (visit_) visit_(path_, mark.line + 1);
  }

  void begin_value(const YAML::Mark& mark, const Json& value) {
    count(value, std::ssize(levels_));
    if (!levels_.empty() && levels_.back().value.is_array())
      enter(mark, std::to_string(levels_.back().value.size()));
  }

  void remember(YAML::anchor_t anchor, const Json& value) {
    if (anchor == YAML::NullAnchor) return;
    count(value, 0);
    anchors_[anchor] = value;
  }

  void end_value(Json value) {
    if (levels_.empty()) {
      root_ = std::move(value);
      return;
    }
    Level& level = levels_.back();
    if (level.value.is_array()) {
      level.value.push_back(std::move(value));
    } else if (path_.back() == "<<" && value.is_object()) {
      value.update(level.value);
      level.value = std::move(value);
    } else {
      level.value[path_.back()] = std::move(value);
    }
    level.has_key = false;
    path_.pop_back();
  }

  void add_scalar(const YAML::Mark& mark, YAML::anchor_t anchor, const Json& value,
                  const std::string& as_key) {
    begin_value(mark, value);
    remember(anchor, value);
    if (!awaits_key()) return end_value(value);
    levels_.back().has_key = true;
    enter(mark, as_key);
  }

  void open(const YAML::Mark& mark, YAML::anchor_t anchor, Json empty) {
    if (awaits_key()) throw YAML::ParserException(mark, "a key must be a word");
    begin_value(mark, empty);
    levels_.push_back({std::move(empty), anchor});
  }

  void close() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    if (level.call_arguments > 0 && level.value.size() == level.call_arguments)
      level.value = Json(level.value.back());
    remember(level.anchor, level.value);
    end_value(std::move(level.value));
  }

  const std::string& where_;
  const std::string& remedy_;
  const ValueVisitor& visit_;
  std::vector<Level> levels_;
  JsonPath path_;
  std::map<YAML::anchor_t, Json> anchors_;
  Json root_;
  Index values_ = 0;
  Index bytes_ = 0;
};

}  // namespace

Json parse_yaml(const std::string& text, const std::string& where, const std::string& remedy,
                const ValueVisitor& visit) {
  // The library looks ahead through a whole bracketed list, at some 300 bytes for each item.
  if (std::ssize(text) > limits::kYamlBytes)
    refuse_excess(where, "the document", limits::kYamlBytes, "bytes", remedy);
  std::istringstream input(text);
  YamlTree tree(where, remedy, visit);
  try {
    YAML::Parser parser(input);
    parser.HandleNextDocument(tree);
    Json document = tree.take();
    if (parser.HandleNextDocument(tree) && (!tree.take().is_null() || parser))
      throw InputError(where, "goes on after its first YAML document", remedy);
    return document;
  } catch (const YAML::Exception& error) {
    throw InputError(where,
                     fmt::format("line {} is not valid YAML: {}", error.mark.line + 1, error.msg),
                     remedy);
  }
}

}  // namespace shardpress
