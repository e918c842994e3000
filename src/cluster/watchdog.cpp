#include "cluster/watchdog.h"

#include <fmt/format.h>
#include <mpi.h>
#include <pthread.h>
#include <unistd.h>

#include <condition_variable>
#include <ctime>
#include <mutex>
#include <thread>

namespace shardpress {
namespace {

constexpr double kLongestTick = 0.2;
constexpr double kTickWhileLeaving = 0.001;
constexpr double kBeatsPerTimeout = 10;

double seconds_on(clockid_t clock) {
  timespec time{};
  ::clock_gettime(clock, &time);
  return static_cast<double>(time.tv_sec) + 1e-9 * static_cast<double>(time.tv_nsec);
}

/// Detects progress (CPU time or file I/O) in the constructing thread and its worker threads.
class Activity {
 public:
  Activity() { ::pthread_getcpuclockid(::pthread_self(), &main_clock_); }

  /// Whether work advanced since the last call, `seconds` ago. The calling thread does not count.
  bool any(double seconds) {
    // Libraries have threads that wake now and then, whatever the state of the work.
    constexpr double kLeastShareOfCore = 0.01;
    const double main = seconds_on(main_clock_);
    const double all = seconds_on(CLOCK_PROCESS_CPUTIME_ID) - seconds_on(CLOCK_THREAD_CPUTIME_ID);
    const Index transfers = file_transfers();
    const bool moved =
        main > main_ || transfers > transfers_ || all - all_ > kLeastShareOfCore * seconds;
    main_ = main;
    all_ = all;
    transfers_ = transfers;
    return moved;
  }

 private:
  clockid_t main_clock_{};
  double main_ = 0;
  double all_ = 0;
  Index transfers_ = 0;
};

bool is_complete(MPI_Request& request) {
  int done = 0;
  MPI_Test(&request, &done, MPI_STATUS_IGNORE);
  return done != 0;
}

/// Heartbeats to the next rank and from the previous one. The last announces a clean exit.
class Ring {
 public:
  explicit Ring(const Cluster& cluster)
      : next_((cluster.rank() + 1) % cluster.size()),
        previous_((cluster.rank() + cluster.size() - 1) % cluster.size()) {
    MPI_Comm_dup(MPI_Comm_f2c(cluster.communicator()), &ranks_);
    listen();
  }
  Ring(const Ring&) = delete;
  Ring& operator=(const Ring&) = delete;
  ~Ring() { MPI_Comm_free(&ranks_); }

  [[nodiscard]] int previous() const { return previous_; }

  void beat(bool is_last) {
    if (sent_ == kFarewell || !is_complete(sending_)) return;
    sent_ = is_last ? kFarewell : kBeat;
    MPI_Isend(&sent_, 1, MPI_CHAR, next_, 0, ranks_, &sending_);
  }

  /// Whether the previous rank has sent a heartbeat since the last call, or has exited cleanly.
  bool hears() {
    bool heard = has_left_;
    while (!has_left_ && is_complete(receiving_)) {
      heard = true;
      has_left_ = received_ == kFarewell;
      if (!has_left_) listen();
    }
    return heard;
  }

  [[nodiscard]] bool is_over() { return has_left_ && sent_ == kFarewell && is_complete(sending_); }

 private:
  static constexpr char kBeat = 0;
  static constexpr char kFarewell = 1;

  void listen() { MPI_Irecv(&received_, 1, MPI_CHAR, previous_, 0, ranks_, &receiving_); }

  int next_;
  int previous_;
  MPI_Comm ranks_ = MPI_COMM_NULL;
  MPI_Request sending_ = MPI_REQUEST_NULL;
  MPI_Request receiving_ = MPI_REQUEST_NULL;
  char sent_ = kBeat;
  char received_ = kBeat;
  bool has_left_ = false;
};

}  // namespace

class Watchdog::Watch {
 public:
  Watch(const Cluster& cluster, double seconds, Log& log)
      : cluster_(cluster),
        timeout_(seconds),
        log_(log),
        names_(cluster.gather_text(cluster.describe_rank())),
        ring_(cluster),
        thread_([this](const std::stop_token& leaving) { run(leaving); }) {}

 private:
  void run(const std::stop_token& leaving) {
    const double tick = std::min(kLongestTick, timeout_ / kBeatsPerTimeout);
    double since_beat = 0;
    double silent = 0;
    double idle = 0;
    while (!ring_.is_over()) {
      const Stopwatch watch;
      sleep(tick, leaving);
      // Capped, so that time in which the whole job was suspended does not count as silence.
      const double elapsed = std::min(watch.seconds(), 2 * tick);
      since_beat += elapsed;
      const bool is_leaving = leaving.stop_requested();
      if (is_leaving || since_beat >= std::min(1.0, timeout_ / kBeatsPerTimeout)) {
        ring_.beat(is_leaving);
        since_beat = 0;
      }
      silent = ring_.hears() ? 0 : silent + elapsed;
      idle = is_leaving || activity_.any(elapsed) ? 0 : idle + elapsed;
      if (silent >= timeout_) {
        end_job(ring_.previous(), "has not answered", "it is dead, stopped or cut off",
                "check that node");
      }
      if (idle >= timeout_) {
        end_job(cluster_.rank(), "has neither computed, read nor written", "it is stuck",
                "check that node's file systems, or raise --timeout");
      }
    }
  }

  static void sleep(double seconds, const std::stop_token& leaving) {
    using Seconds = std::chrono::duration<double>;
    if (leaving.stop_requested()) return std::this_thread::sleep_for(Seconds(kTickWhileLeaving));
    std::mutex unused;
    std::unique_lock asleep(unused);
    std::condition_variable_any().wait_for(asleep, leaving, Seconds(seconds), [] { return false; });
  }

  [[noreturn]] void end_job(int rank, const char* symptom, const char* cause,
                            const std::string& remedy) const {
    // The log's disk or MPI may be what hangs. The alarm then kills this rank, as a sign to the
    // launcher.
    constexpr unsigned kLastSeconds = 10;
    ::alarm(kLastSeconds);
    const RunError error(names_[rank],
                         fmt::format("{} for {:g} s, so {}", symptom, timeout_, cause),
                         remedy + ", then run the same command again");
    print_error(error.what());
    log_.record_last_words(std::string("error: ") + error.what());
    cluster_.abort(error.code());
  }

  const Cluster& cluster_;
  double timeout_;
  Log& log_;
  std::vector<std::string> names_;
  Ring ring_;
  Activity activity_;
  std::jthread thread_;
};

Watchdog::Watchdog(const Cluster& cluster, int seconds, Log& log) {
  if (cluster.size() == 1) return;
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  // Ranks that were given different time-outs must still come to one decision.
  const std::vector<Index> most = cluster.max({seconds, level < MPI_THREAD_MULTIPLE ? 1 : 0});
  if (most[0] == 0) return;
  if (most[1] == 0) {
    watch_ = std::make_unique<Watch>(cluster, static_cast<double>(most[0]), log);
  } else {
    log.info("MPI runs without MPI_THREAD_MULTIPLE, so no watchdog will notice a stuck rank");
  }
}

Watchdog::~Watchdog() = default;

}  // namespace shardpress
