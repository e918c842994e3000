#pragma once

// Detects mistakes in how the ranks were started.

#include "base/log.h"
#include "cluster/cluster.h"

namespace shardpress {

[[nodiscard]] bool started_by_launcher();

/// Call before MPI_Init, which aborts a process that it cannot connect to the others.
void warn_if_mpi_may_not_start();

/// Throws `InputError` if the launcher started several processes, and MPI sees each alone.
void check_ranks_are_joined(const Cluster& cluster);

/// Collective. Warns if ranks with this many threads leave part of their allocation idle.
void warn_of_idle_cores(const Cluster& cluster, int threads, Log& log);
/// Warns if the job runs as one process in a Slurm allocation of several tasks.
void warn_of_idle_tasks(Log& log);

}  // namespace shardpress
