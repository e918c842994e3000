#pragma once

// Stopping at a safe point on SIGUSR1. Any one rank's signal stops them all, by way of a vote.

namespace shardpress {

/// Installs the signal's handler. That is the program's to do, and never the library's.
void listen_for_stop();

/// Whether this process had the signal at least `seconds` ago.
[[nodiscard]] bool stop_is_asked(double seconds = 0);

/// Throws an `Error` with `ExitCode::kStopped`.
[[noreturn]] void stop_now();

/// For work inside `Cluster::together`.
inline void stop_if_asked(double seconds = 0) {
  if (stop_is_asked(seconds)) stop_now();
}

}  // namespace shardpress
