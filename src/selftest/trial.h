#pragma once

#include <string>

#include "base/file.h"
#include "selftest/plain_numbers.h"
#include "selftest/table.h"

namespace shardpress::selftest {

/// A value may be off by `absolute + relative * |expected|`.
struct Tolerance {
  double absolute = 0;
  double relative = 0;

  /// For a result that is then rounded to this precision.
  [[nodiscard]] Tolerance stored_in(Precision precision) const {
    return {absolute, relative + (precision == Precision::kBfloat16 ? 0x1p-8 : 0)};
  }
};

/// What an output holds before it is written. Every element type has this value.
constexpr double kUnwritten = 77;

/// One run of one check on one rank. A mismatch is noted and not thrown, so that the ranks stay in
/// step. Random numbers are the same in every run and on every rank.
class Trial {
 public:
  Trial(Worker worker, bool is_quick, Path scratch_folder)
      : cluster(worker.cluster),
        device(worker.device),
        quick(is_quick),
        folder(std::move(scratch_folder)) {}

  /// Uniform float32 values.
  [[nodiscard]] Table random(Index rows, Index columns, double low = -1, double high = 1);
  /// Uniform integers from `low` to `high`, both included.
  [[nodiscard]] Table integers(Index rows, Index columns, Index low, Index high);
  [[nodiscard]] Table permutation(Index size);

  /// Uploads a table: `matrix` with `padded_stride`, and `array` without padding.
  [[nodiscard]] DeviceTable matrix(Table table, Precision precision = Precision::kFloat32);
  [[nodiscard]] DeviceTable array(Table table, Element element = Element::kFloat32);

  /// The precisions that the back end's GEMMs take.
  [[nodiscard]] std::vector<Precision> product_precisions() const;
  /// The bytes that are left of the device's budget.
  [[nodiscard]] Index free_bytes() const;

  /// Downloads a table, and fails the trial if memory around it was written.
  Table download(const std::string& what, const DeviceTable& table);
  /// Fails the trial if a value is off by more than `tolerance`. NaN matches NaN.
  void compare(const std::string& what, const Table& expected, const Table& found,
               Tolerance tolerance = {});
  void compare(const std::string& what, const Table& expected, const DeviceTable& found,
               Tolerance tolerance = {});
  void compare_bytes(const std::string& what, std::span<const std::byte> expected,
                     std::span<const std::byte> found);
  /// Adds bytes that were compared elsewhere to the summary's count.
  void count_equal(Index bytes) { bytes_ += bytes; }
  /// Marks the trial as failed. Only the first failure's text is kept.
  void fail(const std::string& what);
  /// Adds to what is shown if the check passes.
  void note(const std::string& what);

  [[nodiscard]] const std::string& failure() const { return failure_; }
  /// The notes, how much was compared, and how near it came to its tolerance.
  [[nodiscard]] std::string summary() const;

  const Cluster& cluster;
  Backend& device;
  const bool quick;
  /// A temporary folder that all ranks see.
  const Path folder;

 private:
  double next_fraction();

  std::uint64_t state_ = 0;
  std::string failure_;
  std::vector<std::string> notes_;
  Index values_ = 0;
  Index bytes_ = 0;
  double closest_error_ = 0;
  double closest_allowance_ = 0;
};

}  // namespace shardpress::selftest
