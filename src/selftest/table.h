#pragma once

#include <array>
#include <functional>
#include <vector>

#include "device/buffer.h"

namespace shardpress::selftest {

/// A matrix of doubles on the host, in which references are computed.
struct Table {
  Table(Index height, Index width, double value = 0);
  Table(Index height, Index width, const std::function<double(Index, Index)>& entry);

  double& operator()(Index row, Index column) { return values[row * columns + column]; }
  double operator()(Index row, Index column) const { return values[row * columns + column]; }
  /// The value at `position`, for a table that holds indices.
  [[nodiscard]] Index index(Index position) const { return static_cast<Index>(values[position]); }

  [[nodiscard]] Table map(const std::function<double(double)>& function) const;
  [[nodiscard]] Table transposed() const;
  /// The symmetric matrix with this lower triangle.
  [[nodiscard]] Table mirrored() const;
  /// The table with each value rounded as a GEMM operand of this precision stores it.
  [[nodiscard]] Table rounded(Precision precision) const;

  Index rows;
  Index columns;
  std::vector<double> values;
};

/// A table of one row.
[[nodiscard]] Table row_of(const std::vector<double>& values);

/// A table with a row for each record, and a column for each of the given members.
template <class Record, class... Fields>
[[nodiscard]] Table table_of(const std::vector<Record>& records, Fields Record::*... members) {
  return {std::ssize(records), sizeof...(members), [&](Index row, Index column) {
            return std::array{static_cast<double>(records[row].*members)...}[column];
          }};
}

enum class Element : std::uint8_t { kFloat32, kBfloat16, kByte, kUint16, kUint32, kInt64 };

/// A table with a copy in a back end's memory. As a `Table` it keeps the values that were uploaded.
/// What lies before, after and between the copy's rows reads as NaN, and shows a stray write.
class DeviceTable : public Table {
 public:
  DeviceTable(Backend& device, Table table, Element element, Index stride);

  template <class T>
  [[nodiscard]] T* as() const {
    return reinterpret_cast<T*>(memory_.data() + kMargin);
  }
  [[nodiscard]] Operand operand() const;
  [[nodiscard]] Matrix matrix() const { return operand().floats(); }

  struct Contents {
    Table table;
    /// Describes the first place outside the table that was written, if any.
    std::optional<std::string> stray_write;
  };
  [[nodiscard]] Contents download() const;

 private:
  static constexpr Index kMargin = 256;

  Index stride_;
  Element element_;
  Buffer<std::byte> memory_;
};

}  // namespace shardpress::selftest
