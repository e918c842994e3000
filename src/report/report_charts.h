#pragma once

// The tables and charts of report.html.

#include <functional>
#include <map>
#include <vector>

#include "report/html.h"

namespace shardpress {

/// The first row is the heading.
[[nodiscard]] Html table_of(const std::vector<std::vector<Html>>& rows);

/// A bar that is filled to a share of its length.
[[nodiscard]] Html bar(double share);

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
