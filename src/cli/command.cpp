#include "cli/command.h"

#include <fmt/format.h>
#include <malloc.h>

#include <cerrno>
#include <csignal>
#include <cstdio>

#include "base/strings.h"
#include "cluster/launch.h"
#include "device/cpu/cpu_backend.h"
#include "device/select.h"

namespace shardpress {

void Context::print(const std::string& text) const {
  worker.cluster.together([&] {
    if (!worker.cluster.is_root()) return;
    if (std::fputs(text.c_str(), stdout) >= 0 && std::fflush(stdout) == 0) return;
    throw RunError("standard output", "cannot write: " + describe_errno(errno),
                   "send it somewhere that has room");
  });
}

void Context::show(const std::string& text) const { print(printable(text)); }

int run_command(const Cluster& cluster, const Placement& placement,
                const std::function<void(const Context&)>& command) {
  // A limit on file size then fails the write, which names the file, instead of killing the rank.
  std::signal(SIGXFSZ, SIG_IGN);
  // A pass over a checkpoint frees and allocates a few megabytes for every piece. Returning them to
  // the system each time would take as long as the work.
  constexpr int kKeptBytes = 32 << 20;
  ::mallopt(M_MMAP_THRESHOLD, kKeptBytes);
  ::mallopt(M_TRIM_THRESHOLD, kKeptBytes);
  Log log(cluster.is_root());
  const Watchdog watchdog(cluster, placement.timeout, log);
  // Declared outside the try, since a clean shutdown of a GPU needs the other ranks.
  std::unique_ptr<Backend> device;
  try {
    const int cores = share_of_cores(cluster);
    const int threads = placement.threads.value_or(cores);
    if (threads > cores) {
      log.warn(
          fmt::format("--threads {} exceeds the {} that a rank has, which is slow; use fewer "
                      "threads or ranks, or mpirun's --bind-to none",
                      threads, counted(cores, "core")));
    }
    device = select_backend({placement.device, threads, placement.device_memory, placement.timeout},
                            cluster, log);
    const bool may_use_more = !placement.threads && !device->memory();
    if (cluster.max({may_use_more ? 0 : 1}).front() == 0) warn_of_idle_cores(cluster, threads, log);
    command({{cluster, *device}, threads, log, placement});
    return static_cast<int>(ExitCode::kDone);
  } catch (const FoundDifference&) {
    return static_cast<int>(ExitCode::kFailed);
  } catch (const AgreedError& error) {
    if (error.code() == ExitCode::kStopped) {
      log.info(error.what());
    } else {
      log.record(std::string("error: ") + error.what());
      if (cluster.is_root()) print_error(error.what());
    }
    return static_cast<int>(error.code());
  } catch (const std::exception&) {
    const Error error = current_error();
    const std::string message =
        (cluster.size() == 1 ? "" : cluster.describe_rank() + ": ") + error.what();
    log.record_last_words("error: " + message);
    print_error(message);
    if (cluster.size() > 1) cluster.abort(error.code());
    return static_cast<int>(error.code());
  }
}

}  // namespace shardpress
