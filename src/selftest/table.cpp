#include "selftest/table.h"

#include <fmt/format.h>

#include <bit>

#include "selftest/plain_numbers.h"

namespace shardpress::selftest {
namespace {

constexpr std::byte kUntouched{0xFF};

Index bytes_of(Element element) {
  switch (element) {
    case Element::kByte:
      return 1;
    case Element::kBfloat16:
    case Element::kUint16:
      return 2;
    case Element::kInt64:
      return 8;
    default:
      return 4;
  }
}

// An element is the low bytes of these bits.
std::int64_t encode(double value, Element element) {
  if (element == Element::kFloat32) return std::bit_cast<std::uint32_t>(static_cast<float>(value));
  if (element == Element::kBfloat16)
    return encode(kBfloat16Format.round(value), Element::kFloat32) >> 16;
  return static_cast<std::int64_t>(value);
}

double decode(std::int64_t bits, Element element) {
  if (element == Element::kFloat32) return std::bit_cast<float>(static_cast<std::uint32_t>(bits));
  if (element == Element::kBfloat16) return decode(bits << 16, Element::kFloat32);
  return static_cast<double>(bits);
}

}  // namespace

Table::Table(Index height, Index width, double value)
    : rows(height), columns(width), values(height * width, value) {}

Table::Table(Index height, Index width, const std::function<double(Index, Index)>& entry)
    : Table(height, width) {
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) (*this)(row, column) = entry(row, column);
  }
}

Table Table::map(const std::function<double(double)>& function) const {
  return {rows, columns, [&](Index row, Index column) { return function((*this)(row, column)); }};
}

Table Table::transposed() const {
  return {columns, rows, [&](Index row, Index column) { return (*this)(column, row); }};
}

Table Table::mirrored() const {
  return {rows, columns, [&](Index i, Index j) { return (*this)(std::max(i, j), std::min(i, j)); }};
}

Table Table::rounded(Precision precision) const {
  return map([&](double value) { return stored(precision, value); });
}

Table row_of(const std::vector<double>& values) {
  Table table(1, std::ssize(values));
  table.values = values;
  return table;
}

DeviceTable::DeviceTable(Backend& device, Table table, Element element, Index stride)
    : Table(std::move(table)), stride_(stride), element_(element) {
  const Index width = bytes_of(element);
  Bytes bytes(2 * kMargin + rows * stride * width, kUntouched);
  for (Index row = 0; row < rows; ++row) {
    for (Index column = 0; column < columns; ++column) {
      const std::int64_t bits = encode((*this)(row, column), element);
      std::memcpy(&bytes[kMargin + (row * stride + column) * width], &bits, width);
    }
  }
  memory_ = Buffer(device, bytes);
}

Operand DeviceTable::operand() const {
  return {as<std::byte>(), rows, columns, stride_,
          element_ == Element::kBfloat16 ? Precision::kBfloat16 : Precision::kFloat32};
}

DeviceTable::Contents DeviceTable::download() const {
  const Index width = bytes_of(element_);
  Bytes bytes = memory_.download();
  Contents contents{Table(rows, columns)};
  for (Index row = 0; row < rows; ++row) {
    std::byte* start = &bytes[kMargin + row * stride_ * width];
    for (Index column = 0; column < columns; ++column) {
      std::int64_t bits = 0;
      std::memcpy(&bits, start + column * width, width);
      contents.table(row, column) = decode(bits, element_);
    }
    std::fill_n(start, columns * width, kUntouched);
  }
  const auto stray = std::ranges::find_if(bytes, [](std::byte byte) { return byte != kUntouched; });
  if (stray == bytes.end()) return contents;
  const Index offset = stray - bytes.begin() - kMargin;
  contents.stray_write =
      offset < 0 ? fmt::format("{} bytes before its start", -offset)
                 : fmt::format("at [{}, {}]", offset / width / stride_, offset / width % stride_);
  return contents;
}

}  // namespace shardpress::selftest
