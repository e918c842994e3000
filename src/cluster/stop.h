#pragma once

// Stopping at a safe point on SIGUSR1. Any one rank's signal stops them all, by way of a vote.

namespace shardpress {

/// Installs the SIGUSR1 handler. Only the program may call this, never the library.
void listen_for_stop();

/// Whether this process received SIGUSR1 at least `seconds` ago.
[[nodiscard]] bool stop_is_asked(double seconds = 0);

/// Throws an `Error` with `ExitCode::kStopped`.
[[noreturn]] void stop_now();

/// Throws if `stop_is_asked`. Call it inside `Cluster::together`, so that all ranks stop.
inline void stop_if_asked(double seconds = 0) {
  if (stop_is_asked(seconds)) stop_now();
}

}  // namespace shardpress
