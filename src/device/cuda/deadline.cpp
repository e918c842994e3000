#include "device/cuda/deadline.h"

#include <fmt/format.h>

#include <atomic>
#include <condition_variable>
#include <cstdlib>
#include <mutex>

namespace shardpress::cuda {
namespace {

constexpr int kLooksPerSecond = 5;

std::atomic<int> open_calls = 0;
std::atomic<unsigned> finished_calls = 0;

}  // namespace

DeviceCall::DeviceCall() { ++open_calls; }

DeviceCall::~DeviceCall() {
  --open_calls;
  ++finished_calls;
}

std::jthread keep_watch(std::function<std::optional<RunError>()> look) {
  return std::jthread([look = std::move(look)](const std::stop_token& stop) {
    std::mutex unused;
    std::unique_lock asleep(unused);
    std::condition_variable_any sleep;
    const std::chrono::milliseconds interval(1000 / kLooksPerSecond);
    while (!sleep.wait_for(asleep, stop, interval, [&] { return stop.stop_requested(); })) {
      if (const std::optional<RunError> error = look()) {
        print_error(error->what());
        std::_Exit(static_cast<int>(error->code()));
      }
    }
  });
}

// It counts looks and not seconds, so that the time of a suspended job does not count.
std::jthread enforce_deadline(const std::string& rank, int seconds) {
  if (seconds == 0) return {};
  return keep_watch([=, seen = 0U, stuck = 0]() mutable -> std::optional<RunError> {
    const unsigned finished = finished_calls;
    stuck = open_calls > 0 && finished == seen ? stuck + 1 : 0;
    seen = finished;
    if (stuck / kLooksPerSecond < seconds) return std::nullopt;
    return RunError(
        rank + ": GPU",
        fmt::format("has not answered for {} s, so a kernel or a message between GPUs hangs",
                    seconds),
        "run `shardpress selftest` on these nodes, or raise --timeout; then run the same command "
        "again");
  });
}

}  // namespace shardpress::cuda
