#pragma once

#include <optional>
#include <string>
#include <vector>

#include "base/log.h"
#include "device/backend.h"

namespace shardpress::selftest {

struct Options {
  /// Tiny sizes, for an emulated or instrumented device.
  bool quick = false;
  /// The parent of the self-test's temporary folder; by default, the system's temporary folder.
  std::optional<std::string> scratch;
  /// Runs only the checks whose names start with this. Rates are named "rate/" and their key.
  std::string only;
};

struct Outcome {
  std::string name;
  bool passed;
  /// What rank 0 compared, or what went wrong on the first rank that failed.
  std::string detail;
  double seconds;
  std::vector<int> failed_ranks;
};

struct Rate {
  std::string key;
  std::string label;
  /// "FLOP" or "B".
  std::string unit;
  /// Each rank's rate, per second. Empty where it does not apply or could not be measured.
  std::vector<double> by_rank;
  /// The problem size that the slowest rank timed.
  std::string shape;
};

struct Results {
  /// A rate appears here too if measuring it failed.
  std::vector<Outcome> checks;
  std::vector<Rate> rates;

  [[nodiscard]] std::vector<std::string> failures() const;
};

/// Collective. Checks the back end against plain references, and measures it. A failed check does
/// not stop the others. An error after which they cannot go on is thrown, with the check's name.
[[nodiscard]] Results run(Worker worker, const Options& options, Log& log);

}  // namespace shardpress::selftest
