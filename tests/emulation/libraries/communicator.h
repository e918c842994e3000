#pragma once

#include <mpi.h>
#include <nccl.h>

#include <atomic>
#include <map>
#include <string_view>

#include "emulation/core/scheduler.h"

/// Never deleted, so that use of a destroyed communicator is reported. The atomics are thread-safe.
struct ncclComm {
  MPI_Comm ranks = MPI_COMM_NULL;
  int rank = 0;
  int size = 1;
  int device = 0;
  /// The end of the communicator's latest NCCL group on each stream.
  std::map<emulation::Stream*, emulation::Index> last_groups;
  std::atomic<ncclResult_t> error = ncclSuccess;
  std::atomic<bool> ended = false;
};

namespace emulation {

/// Checks a communicator's handle. Faults if it is null, destroyed or aborted.
ncclComm& communicator_of(ncclComm_t comm, std::string_view call);

/// What `ncclGetLastError` returns.
extern std::atomic<const char*> last_nccl_error;

}  // namespace emulation
