#pragma once

// Running a job from a program that has set up MPI itself.

#include <mpi.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace shardpress {

/// The arguments of `shardpress compress`. An empty string means that the argument is not given.
struct CompressOptions {
  std::string model;
  std::string output;
  /// A job file, or the name of a recipe.
  std::string job;
  std::string calibration;
  /// Job keys to set, each as KEY=VALUE, as for --set.
  std::vector<std::string> settings;
  bool overwrite = false;
  /// "auto", "cpu" or "cuda".
  std::string device = "auto";
  /// Threads per rank. By default, the rank's share of its cores among the communicator's ranks.
  std::optional<int> threads;
  /// Bytes of host memory per rank. By default, the rank's share among the communicator's ranks,
  /// which does not account for what the calling program holds.
  std::optional<std::int64_t> memory;
  std::optional<std::int64_t> device_memory;
  std::string scratch;
  std::optional<int> groups;
  /// The watchdog's time limit in seconds. It runs only if MPI has MPI_THREAD_MULTIPLE.
  std::optional<int> timeout;
  /// The serving engine that will load the output, as for --engine.
  std::string engine;
};

/// Collective over `communicator`, and involves no other rank. MPI must have been initialized with
/// at least MPI_THREAD_FUNNELED, by the calling thread. Progress goes to standard error.
///
/// At bad input or a failed write, all ranks throw the same std::runtime_error, and may go on. A
/// failure that the other ranks cannot be told of, such as a GPU's fault, is printed and ends in
/// MPI_Abort, since they would wait for ever.
void compress(const CompressOptions& options, MPI_Comm communicator);

}  // namespace shardpress
