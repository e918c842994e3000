#include "selftest/trial.h"

#include <fmt/format.h>

#include <cmath>
#include <limits>

#include "base/strings.h"

namespace shardpress::selftest {

// SplitMix64.
double Trial::next_fraction() {
  std::uint64_t bits = state_ += 0x9E3779B97F4A7C15U;
  bits = (bits ^ (bits >> 30)) * 0xBF58476D1CE4E5B9U;
  bits = (bits ^ (bits >> 27)) * 0x94D049BB133111EBU;
  return static_cast<double>((bits ^ (bits >> 31)) >> 11) * 0x1p-53;
}

Table Trial::random(Index rows, Index columns, double low, double high) {
  Table table(rows, columns);
  for (double& value : table.values) value = single(low + (high - low) * next_fraction());
  return table;
}

Table Trial::integers(Index rows, Index columns, Index low, Index high) {
  Table table(rows, columns, static_cast<double>(low));
  for (double& value : table.values) {
    value += std::floor(static_cast<double>(high - low + 1) * next_fraction());
  }
  return table;
}

Table Trial::permutation(Index size) {
  Table order(1, size, [](Index /*row*/, Index i) { return i; });
  for (Index i = 1; i < size; ++i) std::swap(order(0, i), order(0, integers(1, 1, 0, i).index(0)));
  return order;
}

DeviceTable Trial::matrix(Table table, Precision precision) {
  const Index stride = padded_stride(table.columns);
  return {device, std::move(table),
          precision == Precision::kFloat32 ? Element::kFloat32 : Element::kBfloat16, stride};
}

DeviceTable Trial::array(Table table, Element element) {
  const Index stride = table.columns;
  return {device, std::move(table), element, stride};
}

std::vector<Precision> Trial::product_precisions() const {
  if (device.fastest_precision() == Precision::kFloat32) return {Precision::kFloat32};
  return {Precision::kFloat32, device.fastest_precision()};
}

Index Trial::free_bytes() const {
  const std::optional<DeviceMemory> memory = device.memory();
  return memory ? memory->budget - memory->used : std::numeric_limits<Index>::max();
}

Table Trial::download(const std::string& what, const DeviceTable& table) {
  DeviceTable::Contents contents = table.download();
  if (contents.stray_write) {
    fail(fmt::format("{}: memory outside the {} x {} result was written, {}", what,
                     contents.table.rows, contents.table.columns, *contents.stray_write));
  }
  return std::move(contents.table);
}

void Trial::compare(const std::string& what, const Table& expected, const Table& found,
                    Tolerance tolerance) {
  if (expected.rows != found.rows || expected.columns != found.columns) {
    throw std::logic_error(what + ": the tables differ in shape");
  }
  const Index count = std::ssize(expected.values);
  Index wrong = 0;
  Index first = 0;
  const auto allowance = [&](Index i) {
    return tolerance.absolute + tolerance.relative * std::abs(expected.values[i]);
  };
  for (Index i = 0; i < count; ++i) {
    if (expected.values[i] == found.values[i]) continue;
    if (std::isnan(expected.values[i]) && std::isnan(found.values[i])) continue;
    const double error = std::abs(found.values[i] - expected.values[i]);
    if (!(error <= allowance(i))) {
      if (wrong++ == 0) first = i;
    } else if (error * closest_allowance_ >= closest_error_ * allowance(i)) {
      closest_error_ = error;
      closest_allowance_ = allowance(i);
    }
  }
  values_ += count;
  if (wrong == 0) return;
  fail(fmt::format("{}: at [{}, {}] expected {:.10g}{}, found {:.10g} ({} of {} x {} differ)", what,
                   first / expected.columns, first % expected.columns, expected.values[first],
                   allowance(first) > 0 ? fmt::format(" within {:.2g}", allowance(first)) : "",
                   found.values[first], wrong, expected.rows, expected.columns));
}

void Trial::compare(const std::string& what, const Table& expected, const DeviceTable& found,
                    Tolerance tolerance) {
  compare(what, expected, download(what, found), tolerance);
}

void Trial::compare_bytes(const std::string& what, std::span<const std::byte> expected,
                          std::span<const std::byte> found) {
  bytes_ += std::ssize(expected);
  if (expected.size() != found.size()) {
    fail(fmt::format("{}: expected {} bytes, found {}", what, expected.size(), found.size()));
    return;
  }
  const auto [left, right] = std::ranges::mismatch(expected, found);
  if (left == expected.end()) return;
  fail(fmt::format("{}: at byte {} of {} expected {:#04x}, found {:#04x}", what,
                   left - expected.begin(), expected.size(), std::to_integer<int>(*left),
                   std::to_integer<int>(*right)));
}

void Trial::fail(const std::string& what) {
  if (failure_.empty()) failure_ = what;
}

void Trial::note(const std::string& what) { notes_.push_back(what); }

std::string Trial::summary() const {
  std::vector<std::string> parts = notes_;
  if (bytes_ > 0) parts.push_back(format_bytes(bytes_) + " equal");
  if (closest_allowance_ > 0) {
    parts.push_back(fmt::format("{}, at worst off by {:.2g} where {:.2g} is allowed",
                                counted(values_, "value"), closest_error_, closest_allowance_));
  } else if (values_ > 0) {
    parts.push_back(counted(values_, "value") + " exact");
  }
  return join(parts, "; ");
}

}  // namespace shardpress::selftest
