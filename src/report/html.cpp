#include "report/html.h"

#include <fmt/core.h>

#include <algorithm>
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
