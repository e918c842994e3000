#pragma once

#include "selftest/trial.h"

namespace shardpress::selftest {

struct Check {
  /// "AREA/WHAT". Every kernel has a check called "kernel/" and its functor's name.
  std::string name;
  std::function<void(Trial&)> run;
  /// Whether the check communicates with the other ranks.
  bool collective = false;
};
using Checks = std::vector<Check>;

// Each function adds the checks of one file.
void add_copy_checks(Checks& checks);
void add_activation_checks(Checks& checks, bool quick);
void add_statistics_checks(Checks& checks, bool quick);
void add_rounding_checks(Checks& checks);
void add_packing_checks(Checks& checks, bool quick);
void add_gptq_checks(Checks& checks);
void add_matrix_checks(Checks& checks);
void add_expert_checks(Checks& checks);
void add_solver_checks(Checks& checks);
void add_pruning_checks(Checks& checks);
void add_library_checks(Checks& checks);
void add_collective_checks(Checks& checks);
void add_partition_checks(Checks& checks);
void add_job_checks(Checks& checks);

/// A GPU's grid is capped, and its threads stride over the rest. These extents exceed the cap: in
/// single lanes, in rows that each take a team, and in lanes that each take a team.
constexpr Index kLanesBeyondGrid = 4'300'003;
constexpr Index kRowsBeyondGrid = 140'003;
constexpr Index kColumnsBeyondGrid = 530'003;

}  // namespace shardpress::selftest
