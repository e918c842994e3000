#include "cluster/stop.h"

#include <atomic>
#include <chrono>
#include <csignal>

#include "base/error.h"

namespace shardpress {
namespace {

using Clock = std::chrono::steady_clock;

constexpr Clock::time_point kNever = Clock::time_point::max();
std::atomic<Clock::time_point> asked_at = kNever;
static_assert(decltype(asked_at)::is_always_lock_free);

// Launchers may deliver the signal twice, and the first counts.
void note_signal(int /*number*/) {
  Clock::time_point unset = kNever;
  asked_at.compare_exchange_strong(unset, Clock::now());
}

}  // namespace

void listen_for_stop() {
  struct sigaction action{};
  action.sa_handler = note_signal;
  action.sa_flags = SA_RESTART;
  ::sigaction(SIGUSR1, &action, nullptr);
}

bool stop_is_asked(double seconds) {
  const Clock::time_point at = asked_at;
  return at != kNever && std::chrono::duration<double>(Clock::now() - at).count() >= seconds;
}

void stop_now() {
  throw Error(ExitCode::kStopped, "stopped by SIGUSR1; run the same command again to go on");
}

}  // namespace shardpress
