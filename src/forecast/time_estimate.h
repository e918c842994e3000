#pragma once

// How long a job will take, from counts of its operations.

#include <array>
#include "forecast/rates.h"
#include "run/resources.h"

namespace shardpress {

enum class Task : std::uint8_t {
  kRead,
  kForward,
  kStatistics,
  kFactor,
  kSolve,
  kExchange,
  kSpill,
  kWrite
};
constexpr std::array kTaskNames{"read",  "forward",  "statistics", "factor",
                                "solve", "exchange", "spill",      "write"};

struct TimeEstimate {
  /// For each task, on the busiest rank.
  std::array<double, kTaskNames.size()> seconds{};
  /// The bytes that all ranks receive.
  double traffic = 0;

  double& operator[](Task task) { return seconds.at(static_cast<std::size_t>(task)); }
  void add(const TimeEstimate& other, double times);
  [[nodiscard]] double total() const;
};

struct TimeSetting {
  int ranks;
  int ranks_per_node;
  const Arrangement& arrangement;
  const Processor& processor;
  Rates rates;
};

/// Takes every router to be even, and nothing to overlap but a GPU's reading and gathers.
[[nodiscard]] TimeEstimate estimate_time(const StoredModel& model, const Plan& plan,
                                         const JobResources& resources, const TimeSetting& setting);

}  // namespace shardpress
