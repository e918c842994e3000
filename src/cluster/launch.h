#pragma once

// Mistakes in how the ranks were started.

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

[[nodiscard]] bool started_by_launcher();

/// MPI ends a process that it cannot join to the others, so this must come first.
void warn_if_mpi_may_not_start();

/// Throws `InputError` if the launcher started several processes, and MPI sees each alone.
void check_ranks_are_joined(const Cluster& cluster);

/// Collective. Warns if ranks with this many threads leave part of their allocation idle.
void warn_of_idle_cores(const Cluster& cluster, int threads, Log& log);
/// The same for a job that runs alone where Slurm has made room for more.
void warn_of_idle_tasks(Log& log);

}  // namespace shardpress
