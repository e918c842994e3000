#pragma once

// How long a job will take: its counted work, at a rank's rates.

#include <array>

#include "forecast/rates.h"
#include "run/resources.h"

namespace shardpress {

/// What the busiest rank does, which its time follows from.
struct WorkCounts {
  /// A GPU's kernels and library calls.
  double launches = 0;
  /// Floating-point operations in the forward pass and the Hessians, and in the solvers.
  double product_flops = 0;
  double solver_flops = 0;
  /// Bytes between a GPU and its host.
  double transfer_bytes = 0;
  /// Bytes that its back end receives from other ranks.
  double traffic_bytes = 0;
};

struct TimeEstimate {
  /// The seconds of the busiest rank, in the phases that a run reports.
  std::array<double, kPhaseNames.size()> seconds{};
  /// The seconds that spilled activations add, which a run cannot time apart.
  double spill = 0;
  /// The seconds of each pass that comes before the walk.
  std::map<WholePass, double> passes;
  /// The bytes that all ranks receive.
  double traffic = 0;
  WorkCounts counts;
  /// The seconds that it takes to commit a block and to save a snapshot.
  double saving = 0;

  double& operator[](Phase phase) { return seconds.at(static_cast<std::size_t>(phase)); }
  [[nodiscard]] double total() const;
  /// Each phase's name and seconds, and then those of spilling and of any other passes.
  [[nodiscard]] std::vector<std::pair<std::string_view, double>> parts() const;
};

struct TimeSetting {
  int ranks;
  int ranks_per_node;
  int threads;
  const Arrangement& arrangement;
  const Processor& processor;
  Rates rates;
};

/// Takes every router to be even, and overlaps only what the run does.
[[nodiscard]] TimeEstimate estimate_time(const StoredModel& model, const Plan& plan,
                                         const JobResources& resources, const TimeSetting& setting);

}  // namespace shardpress
