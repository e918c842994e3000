#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

/// A random operand too large for a `Table`: one run of bell-shaped values with variance 1,
/// repeated at a period that no row shares.
class Noise {
 public:
  Noise(Trial& trial, Index rows, Index columns, Precision precision = Precision::kFloat32);

  [[nodiscard]] Operand operand() const { return operand_; }
  [[nodiscard]] Matrix matrix() const { return operand_.floats(); }
  [[nodiscard]] double operator()(Index row, Index column) const {
    return run_.values[(row * operand_.stride + column) % run_.columns];
  }

 private:
  Table run_;
  Buffer<std::byte> memory_;
  Operand operand_;
};

/// The shapes of a real job, halved until they fit the budget of every rank; tiny in a quick run.
struct Workload {
  /// Collective. Takes the least free memory of any rank.
  explicit Workload(const Trial& trial);

  Index hidden;
  TileSizes tile_sizes;
  Index tokens;
};

}  // namespace shardpress::selftest
