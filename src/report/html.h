#pragma once

#include <initializer_list>
#include <string>
#include <utility>

namespace shardpress {

/// Markup. Text gets into it only by being escaped, so names from a checkpoint stay text.
class Html {
 public:
  using Attributes = std::initializer_list<std::pair<const char*, std::string>>;

  Html() = default;
  Html(const std::string& text);
  Html(const char* text) : Html(std::string(text)) {}

  friend Html element(const char* tag, const Html& content, Attributes attributes);

  Html& operator+=(const Html& more) {
    markup_ += more.markup_;
    return *this;
  }
  friend Html operator+(Html first, const Html& second) { return first += second; }

  [[nodiscard]] const std::string& markup() const { return markup_; }

 private:
  std::string markup_;
};

[[nodiscard]] Html element(const char* tag, const Html& content = {},
                           Html::Attributes attributes = {});

}  // namespace shardpress
