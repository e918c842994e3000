#include "report/html.h"

#include <fmt/core.h>

namespace shardpress {

Html::Html(const std::string& text) {
  for (const char each : text) {
    if (std::string_view("<>&\"'").find(each) == std::string_view::npos) {
      markup_ += each;
    } else {
      markup_ += fmt::format("&#{};", static_cast<int>(each));
    }
  }
}

Html element(const char* tag, const Html& content, Html::Attributes attributes) {
  Html result;
  result.markup_ = fmt::format("<{}", tag);
  for (const auto& [name, value] : attributes)
    result.markup_ += fmt::format(R"( {}="{}")", name, Html(value).markup_);
  result.markup_ += fmt::format(">{}</{}>", content.markup_, tag);
  return result;
}

}  // namespace shardpress
