#include "tensors/module_pattern.h"

#include <tuple>

namespace shardpress {
namespace {

constexpr std::string_view kExpressionMark = "re:";
constexpr std::string_view kClass = "Linear";
constexpr std::string_view kTableClass = "Embedding";

bool names_embedding(std::string_view module) {
  const std::string_view last = module.substr(module.rfind('.') + 1);
  return last.find("embed") != last.npos || last == "wte";
}

}  // namespace

ModulePattern::ModulePattern(std::string text, const std::string& where) : text_(std::move(text)) {
  if (text_.starts_with(kExpressionMark)) {
    expression_.emplace(text_.substr(kExpressionMark.size()), where);
  }
}

bool ModulePattern::matches(const std::string& linear_module) const {
  if (text_ == kTableClass) return names_embedding(linear_module);
  if (!expression_) return text_ == linear_module || text_ == kClass;
  const std::optional<Range> match = expression_->find(linear_module);
  return match && match->begin == 0;
}

bool ModulePattern::outranks(const ModulePattern& other) const {
  const auto key = [](const ModulePattern& pattern) {
    return std::tuple(pattern.text_ == kClass, pattern.text_ == kTableClass,
                      pattern.expression_.has_value(), pattern.text_);
  };
  return key(*this) < key(other);
}

}  // namespace shardpress
