#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

/// A copy of a result on the host, to be compared bit for bit.
class Bits {
 public:
  Bits(Backend& device, Operand result);

  [[nodiscard]] Index rows() const { return shape_.rows; }
  [[nodiscard]] Index columns() const { return shape_.columns; }
  [[nodiscard]] double operator()(Index row, Index column) const;

  /// `part` must equal the rows from `first_row` on.
  void compare(Trial& trial, const std::string& what, const Bits& part, Index first_row = 0) const;
  /// Collective. Each rank's result must equal that of the first rank with the same processor.
  void compare_between_ranks(Trial& trial, const std::string& what) const;

 private:
  [[nodiscard]] std::span<const std::byte> row_bytes(Index row) const;

  /// The result's shape and precision; its `data` is null.
  Operand shape_;
  Bytes bytes_;
};

}  // namespace shardpress::selftest
