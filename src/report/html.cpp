#include "report/html.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "models/tensor_names.h"

namespace shardpress {
namespace {

// One hue, so that lightness alone tells the value.
std::string shade(double share) {
  return fmt::format("background:hsl(18 85% {:.0f}%);color:{}", 97 - 62 * share,
                     share > 0.8 ? "white" : "black");
}

Html scrolling(const Html& table) { return element("div", table, {{"class", "wide"}}); }

}  // namespace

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

Html table_of(const std::vector<std::vector<Html>>& rows) {
  Html body;
  for (const std::vector<Html>& row : rows) {
    Html cells;
    for (const Html& cell : row) cells += element(&row == &rows.front() ? "th" : "td", cell);
    body += element("tr", cells) + "\n";
  }
  return scrolling(element("table", body));
}

Html bar(double share) {
  return element("meter", {}, {{"value", fmt::format("{:.4f}", std::clamp(share, 0.0, 1.0))}});
}

Html LogChart::draw(const std::string& title,
                    const std::function<std::string(double)>& spell_x) const {
  constexpr double kLeft = 70;
  constexpr double kRight = 600;
  constexpr double kTop = 15;
  constexpr double kBottom = 265;
  constexpr int kSteps = 4;
  std::vector<Point> all = curve;
  all.push_back(marked);
  const double start = std::ranges::min(all, {}, &Point::x).x;
  const double width = std::max(std::ranges::max(all, {}, &Point::x).x - start, 1.0);
  const double low = std::floor(std::log10(std::ranges::min(all, {}, &Point::y).y));
  const double decades =
      std::max(std::ceil(std::log10(std::ranges::max(all, {}, &Point::y).y)) - low, 1.0);
  const auto x_of = [&](double x) {
    return fmt::format("{:.1f}", kLeft + (kRight - kLeft) * (x - start) / width);
  };
  const auto y_of = [&](double y) {
    return fmt::format("{:.1f}", kBottom - (kBottom - kTop) * (std::log10(y) - low) / decades);
  };

  Html parts = element("title", title);
  for (int decade = 0; decade <= decades; ++decade) {
    const double y = std::pow(10, low + decade);
    parts += element("path", {}, {{"d", fmt::format("M{} {}H{}", kLeft, y_of(y), kRight)}}) +
             element("text", fmt::format("{:g}", y),
                     {{"x", "60"}, {"y", y_of(y)}, {"dy", "4"}, {"text-anchor", "end"}});
  }
  for (int step = 0; step <= kSteps; ++step) {
    const double x = start + width * step / kSteps;
    parts += element("text", spell_x(x), {{"x", x_of(x)}, {"y", "290"}, {"text-anchor", "middle"}});
  }
  std::string points;
  for (const auto [x, y] : curve) points += x_of(x) + "," + y_of(y) + " ";
  parts += element("polyline", {}, {{"points", points}}) +
           element("circle", {}, {{"cx", x_of(marked.x)}, {"cy", y_of(marked.y)}, {"r", "5"}});
  return element("svg", parts, {{"viewBox", "0 0 640 300"}, {"class", "chart"}, {"role", "img"}});
}

void HeatMap::add(const std::string& row, const std::string& column, double value,
                  const std::string& name) {
  const auto [number, is_new] = column_numbers_.try_emplace(column, columns_.size());
  if (is_new) columns_.push_back(column);
  Cell& cell = cells_[row].try_emplace(number->second, Cell{value, name}).first->second;
  if (value > cell.value) cell = {value, name};
}

Html HeatMap::draw(const Spelling& spell, bool labels) const {
  double least = std::numeric_limits<double>::max();
  double most = 0;
  std::vector<std::string> rows;
  for (const auto& [row, cells] : cells_) {
    rows.push_back(row);
    for (const auto& [column, cell] : cells) {
      least = std::min(least, cell.value);
      most = std::max(most, cell.value);
    }
  }
  std::ranges::sort(rows, comes_before);

  Html heading = element("th", {});
  for (const std::string& column : columns_) heading += element("th", column);
  Html body = labels ? element("tr", heading) : Html();
  for (const std::string& row : rows) {
    Html line = element("th", row);
    const std::map<std::size_t, Cell>& cells = cells_.at(row);
    for (std::size_t column = 0; column < columns_.size(); ++column) {
      if (!cells.contains(column)) {
        line += element("td", {});
        continue;
      }
      const auto& [value, name] = cells.at(column);
      line += element("td", labels ? spell(value) : "",
                      {{"style", shade(most > least ? (value - least) / (most - least) : 0)},
                       {"title", name + ": " + spell(value)}});
    }
    body += element("tr", line) + "\n";
  }
  const Html legend = element("span", spell(least), {{"style", shade(0)}}) + " to " +
                      element("span", spell(most), {{"style", shade(1)}});
  return element("p", legend, {{"class", "legend"}}) +
         scrolling(element("table", body, {{"class", labels ? "heat" : "heat narrow"}}));
}

}  // namespace shardpress
