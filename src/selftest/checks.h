#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

struct Check {
  /// "AREA/WHAT". Every kernel has a check called "kernel/" and its functor's name.
  /// A quick run leaves out the checks whose names end in ", large".
  std::string name;
  std::function<void(Trial&)> run;
  /// Whether the check communicates with the other ranks.
  bool collective = false;
};
using Checks = std::vector<Check>;

// Each function lists checks of one file.
[[nodiscard]] Checks copy_checks();
[[nodiscard]] Checks activation_checks();
[[nodiscard]] Checks statistics_checks();
[[nodiscard]] Checks rounding_checks();
[[nodiscard]] Checks packing_checks();
[[nodiscard]] Checks block_checks();
[[nodiscard]] Checks gptq_checks();
[[nodiscard]] Checks matrix_checks();
[[nodiscard]] Checks expert_checks();
[[nodiscard]] Checks solver_checks();
[[nodiscard]] Checks pruning_checks();
[[nodiscard]] Checks scan_input_checks();
[[nodiscard]] Checks chunk_checks();
[[nodiscard]] Checks indexer_kernel_checks();
[[nodiscard]] Checks stream_checks();
[[nodiscard]] Checks generation_checks();
[[nodiscard]] Checks library_checks();
[[nodiscard]] Checks attention_checks();
[[nodiscard]] Checks scan_checks();
[[nodiscard]] Checks collective_checks();
[[nodiscard]] Checks indexer_checks();
[[nodiscard]] Checks partition_checks();
[[nodiscard]] Checks job_checks();

/// A GPU's grid is capped, and its threads stride over the rest. These extents exceed the cap: in
/// single lanes, in rows that each take a team, and in lanes that each take a team.
constexpr Index kLanesBeyondGrid = 4'300'003;
constexpr Index kRowsBeyondGrid = 140'003;
constexpr Index kColumnsBeyondGrid = 530'003;

/// One rank's speed at something.
struct Reading {
  double per_second = 0;
  /// What was timed.
  std::string shape;
};

struct Gauge {
  /// In JSON.
  const char* key;
  const char* label;
  /// What is counted: "FLOP" or "B".
  const char* unit;
  /// Collective. Nothing, on every rank, where the back end or the job has no such thing.
  std::optional<Reading> (*measure)(Trial&);
};

[[nodiscard]] std::span<const Gauge> gauges();

}  // namespace shardpress::selftest
