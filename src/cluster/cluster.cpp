#include "cluster/cluster.h"

#include <fmt/format.h>
#include <mpi.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <cstdlib>
#include <thread>

#include "base/log.h"
#include "cluster/launch.h"

namespace shardpress {
namespace {

// Messages go in pieces, so that a wait can tell that bytes still flow. MPI's counts are 32-bit
// too.
constexpr Index kLargestMessage = Index{8} << 20;
// One poll moves only a few fragments of a message.
constexpr int kPollsInBurst = 64;
constexpr double kSecondsBeforeSleeping = 0.05;
constexpr double kShortestSleep = 100e-6;
constexpr double kLongestSleep = 2e-3;
constexpr double kSleepPerSecondWaited = 1e-3;

// MPI's own waits spin, which starves the working ranks wherever ranks share cores.
void wait_for(std::span<MPI_Request> requests) {
  std::vector<int> indices(requests.size());
  Stopwatch idle;
  for (int polls = 1;; polls = (polls + 1) % kPollsInBurst) {
    int done = 0;
    MPI_Testsome(static_cast<int>(requests.size()), requests.data(), &done, indices.data(),
                 MPI_STATUSES_IGNORE);
    if (done == MPI_UNDEFINED) return;
    if (done > 0) {
      idle = {};
    } else if (const double waited = idle.seconds(); waited < kSecondsBeforeSleeping) {
      std::this_thread::yield();
    } else if (polls == 0) {
      std::this_thread::sleep_for(std::chrono::duration<double>(
          std::clamp(waited * kSleepPerSecondWaited, kShortestSleep, kLongestSleep)));
    }
  }
}

std::vector<Index> reduce(std::vector<Index> values, MPI_Op operation, MPI_Comm ranks) {
  std::array<MPI_Request, 1> request{};
  MPI_Iallreduce(MPI_IN_PLACE, values.data(), static_cast<int>(values.size()), MPI_INT64_T,
                 operation, ranks, request.data());
  wait_for(request);
  return values;
}

}  // namespace

struct Cluster::Session {
  explicit Session(Threads threads) {
    int provided = 0;
    warn_if_mpi_may_not_start();
    MPI_Init_thread(nullptr, nullptr,
                    threads == Threads::kAny ? MPI_THREAD_MULTIPLE : MPI_THREAD_FUNNELED,
                    &provided);
  }
  // A duplicate communicator keeps our messages apart from the caller's.
  explicit Session(MPI_Comm callers) {
    MPI_Comm_dup(callers, &ranks);
    MPI_Comm_set_errhandler(ranks, MPI_ERRORS_ARE_FATAL);
  }
  Session(MPI_Comm whole, int part) { MPI_Comm_split(whole, part, 0, &ranks); }
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session() { ranks == MPI_COMM_WORLD ? MPI_Finalize() : MPI_Comm_free(&ranks); }

  MPI_Comm ranks = MPI_COMM_WORLD;
};

Cluster::Cluster() = default;
Cluster::Cluster(Cluster&&) noexcept = default;
Cluster::~Cluster() = default;

Cluster::Cluster(std::unique_ptr<Session> session) : session_(std::move(session)) {
  MPI_Comm_rank(session_->ranks, &rank_);
  MPI_Comm_size(session_->ranks, &size_);
}

Cluster Cluster::join(Threads threads) {
  return started_by_launcher() ? Cluster(std::make_unique<Session>(threads)) : Cluster();
}

Cluster Cluster::on(int communicator) {
  return Cluster(std::make_unique<Session>(MPI_Comm_f2c(communicator)));
}

Cluster Cluster::split(int part) const {
  if (!session_) return {};
  Cluster result(std::make_unique<Session>(session_->ranks, part));
  result.whole_ = this;
  result.members_ = result.concatenate(std::vector{rank_});
  return result;
}

int Cluster::communicator() const { return MPI_Comm_c2f(session_->ranks); }

std::string Cluster::host() {
  std::array<char, 256> name{};
  ::gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string Cluster::describe_rank() const { return fmt::format("rank {} on {}", rank_, host()); }

std::string Cluster::library() {
  std::array<char, MPI_MAX_LIBRARY_VERSION_STRING> text{};
  int length = 0;
  MPI_Get_library_version(text.data(), &length);
  const std::string_view version(text.data());
  return std::string(version.substr(0, version.find_first_of(",\n")));
}

std::string Cluster::thread_level() {
  int level = MPI_THREAD_SINGLE;
  MPI_Query_thread(&level);
  if (level == MPI_THREAD_MULTIPLE) return "MPI_THREAD_MULTIPLE";
  if (level == MPI_THREAD_SERIALIZED) return "MPI_THREAD_SERIALIZED";
  return level == MPI_THREAD_FUNNELED ? "MPI_THREAD_FUNNELED" : "MPI_THREAD_SINGLE";
}

Completion Cluster::exchange(const Messages& messages) const {
  if (!session_) {  // Without MPI, every message is from this rank to itself.
    for (std::size_t i = 0; i < messages.sends.size(); ++i) {
      std::ranges::copy(messages.sends[i].bytes, messages.receives.at(i).bytes.begin());
    }
    return [] {};
  }
  std::vector<MPI_Request> requests;
  const auto start = [&](const std::vector<Message>& list, const auto& post) {
    for (const Message& message : list) {
      for_each_piece({0, std::ssize(message.bytes)}, kLargestMessage, [&](Range piece) {
        post(message.bytes.data() + piece.begin, static_cast<int>(piece.size()), MPI_BYTE,
             message.peer, 0, session_->ranks, &requests.emplace_back());
      });
    }
  };
  start(messages.receives, MPI_Irecv);
  start(messages.sends, MPI_Isend);
  return [requests]() mutable {
    if (!requests.empty()) wait_for(requests);
  };
}

std::vector<Bytes> Cluster::gather(std::span<const std::byte> own, std::optional<int> root) const {
  std::vector<Index> sizes(size_);
  sizes[rank_] = std::ssize(own);
  sizes = sum(sizes);

  const auto wants = [&](int rank) { return root.value_or(rank) == rank; };
  std::vector<Bytes> parts(size_);
  parts[rank_].assign(own.begin(), own.end());
  Messages messages;
  for (int peer = 0; peer < size_; ++peer) {
    if (peer == rank_) continue;
    if (wants(peer)) messages.sends.push_back({peer, parts[rank_]});
    if (wants(rank_)) {
      parts[peer].resize(sizes[peer]);
      messages.receives.push_back({peer, parts[peer]});
    }
  }
  exchange(messages)();
  if (!wants(rank_)) parts.clear();
  return parts;
}

std::vector<std::string> Cluster::gather_text(const std::string& own) const {
  std::vector<std::string> texts;
  for (const Bytes& part : gather(std::as_bytes(std::span(own)))) {
    texts.emplace_back(reinterpret_cast<const char*>(part.data()), part.size());
  }
  return texts;
}

std::string Cluster::from_root(std::string text) const {
  text.resize(max({is_root() ? std::ssize(text) : 0}).front());
  const std::span bytes = std::as_writable_bytes(std::span(text));
  Messages messages;
  for (int peer = 1; is_root() && peer < size_; ++peer) messages.sends.push_back({peer, bytes});
  if (!is_root()) messages.receives.push_back({0, bytes});
  exchange(messages)();
  return text;
}

void Cluster::require_equal(const std::string& own, const InputError& error) const {
  const bool alike = all_equal(own);
  together([&] {
    if (!alike) throw InputError(error);
  });
}

bool Cluster::all_equal(const std::string& own) const {
  const std::string checksum = checksum_of_text(own);
  return std::ranges::count(gather_text(checksum), checksum) == size_;
}

std::vector<Index> Cluster::max(const std::vector<Index>& own) const {
  return size_ == 1 ? own : reduce(own, MPI_MAX, session_->ranks);
}

std::vector<Index> Cluster::sum(const std::vector<Index>& own) const {
  return size_ == 1 ? own : reduce(own, MPI_SUM, session_->ranks);
}

int Cluster::ranks_sharing_cores() const {
  cpu_set_t own;
  CPU_ZERO(&own);
  ::sched_getaffinity(0, sizeof own, &own);
  const std::vector<cpu_set_t> masks = concatenate(std::vector{own});
  const std::vector<std::string> hosts = gather_text(host());
  int sharers = 0;
  for (int peer = 0; peer < size_; ++peer) {
    cpu_set_t common;
    CPU_AND(&common, &own, &masks[peer]);
    if (hosts[peer] == hosts[rank_] && CPU_COUNT(&common) > 0) ++sharers;
  }
  return std::max(1, sharers);
}

void Cluster::together(const std::function<void()>& work) const {
  if (whole_ != nullptr) return whole_->together(work);
  std::vector<Index> codes(size_);
  std::string message;
  try {
    work();
  } catch (const Fault&) {
    throw;
  } catch (const std::exception&) {
    const Error error = current_error();
    codes[rank_] = static_cast<Index>(error.code());
    message = error.what();
  }
  codes = sum(codes);
  constexpr auto kStopped = static_cast<Index>(ExitCode::kStopped);
  auto first =
      std::ranges::find_if(codes, [](Index code) { return code != 0 && code != kStopped; });
  if (first == codes.end()) first = std::ranges::find(codes, kStopped);
  if (first == codes.end()) return;

  const auto failed = first - codes.begin();
  const std::vector<std::string> messages = gather_text(message);
  const std::vector<std::string> names = gather_text(describe_rank());
  const bool is_of_all =
      *first == kStopped || std::ranges::count(messages, messages[failed]) == size_;
  throw AgreedError(static_cast<ExitCode>(*first),
                    (is_of_all ? "" : names[failed] + ": ") + messages[failed]);
}

void Cluster::abort(ExitCode code) const {
  if (session_) MPI_Abort(session_->ranks, static_cast<int>(code));
  std::_Exit(static_cast<int>(code));
}

}  // namespace shardpress
