#pragma once

// The markup, tables and charts of report.html.

#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <utility>
#include <vector>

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

/// The first row is the heading.
[[nodiscard]] Html table_of(const std::vector<std::vector<Html>>& rows);

/// A bar that is filled to a share of its length.
[[nodiscard]] Html bar(double share);

/// A curve through points of positive heights, which are on a logarithmic axis, and one marked
/// point.
struct LogChart {
  struct Point {
    double x;
    double y;
  };

  std::vector<Point> curve;
  Point marked;

  [[nodiscard]] Html draw(const std::string& title,
                          const std::function<std::string(double)>& spell_x) const;
};

class HeatMap {
 public:
  using Spelling = std::function<std::string(double)>;

  /// Of several values in one cell, the largest counts. `name` shows under the pointer.
  void add(const std::string& row, const std::string& column, double value,
           const std::string& name);
  [[nodiscard]] bool empty() const { return cells_.empty(); }

  /// Rows come in their natural order, and columns as they were first added. Shades span the
  /// values. Without `labels`, cells are narrow and show no figures.
  [[nodiscard]] Html draw(const Spelling& spell, bool labels = true) const;

 private:
  struct Cell {
    double value;
    std::string name;
  };

  std::vector<std::string> columns_;
  std::map<std::string, std::size_t> column_numbers_;
  std::map<std::string, std::map<std::size_t, Cell>> cells_;
};

}  // namespace shardpress
