#include <fmt/format.h>
#include <nccl.h>

#include <cstdlib>
#include <deque>
#include <utility>

#include "device/cuda/deadline.h"
#include "device/cuda/links.h"

namespace shardpress::cuda {
namespace {

std::string describe_failure(ncclResult_t status, ncclComm_t communicator) {
  const std::string detail = ncclGetLastError(communicator);
  return ncclGetErrorString(status) + (detail.empty() ? "" : ": " + detail);
}

void check_nccl(ncclResult_t status, const char* what) {
  if (status == ncclSuccess) return;
  if (status == ncclUnhandledCudaError) check_earlier_work();
  throw Fault("NCCL", fmt::format("{} failed: {}", what, describe_failure(status, nullptr)),
              "for details run again with NCCL_DEBUG=WARN; if the nodes have several networks, "
              "name one in NCCL_SOCKET_IFNAME, and if a node's GPUs cannot reach each other, set "
              "NCCL_P2P_DISABLE=1");
}

ncclComm_t connect(const Cluster& cluster) {
  std::vector<ncclUniqueId> id(cluster.is_root() ? 1 : 0);
  if (cluster.is_root()) check_nccl(ncclGetUniqueId(id.data()), "opening a connection");
  id = cluster.concatenate(id);
  ncclComm_t communicator = nullptr;
  const DeviceCall call;
  check_nccl(ncclCommInitRank(&communicator, cluster.size(), id.front(), cluster.rank()),
             "connecting the ranks");
  return communicator;
}

std::vector<int> members_of(const Cluster& ranks) {
  std::vector<int> members(ranks.size());
  for (int rank = 0; rank < ranks.size(); ++rank) members[rank] = ranks.rank_in_whole(rank);
  return members;
}

/// A communicator, with a thread that watches it. When a link fails, NCCL's kernels wait for ever,
/// and even ncclCommAbort may wait, for ranks that have seen no failure.
struct Communicator {
  explicit Communicator(const Cluster& ranks)
      : members(members_of(ranks)),
        handle(connect(ranks)),
        watch(keep_watch([this, name = ranks.whole().describe_rank()] { return failure(name); })) {}

  [[nodiscard]] std::optional<RunError> failure(const std::string& rank) const {
    ncclResult_t state = ncclSuccess;
    const ncclResult_t status = ncclCommGetAsyncError(handle.get(), &state);
    if (status != ncclSuccess) state = status;
    if (state == ncclSuccess || state == ncclInProgress) return std::nullopt;
    return RunError(rank + ": NCCL",
                    "a message between GPUs failed: " + describe_failure(state, handle.get()),
                    "look for a rank or node that failed first, and for details run again with "
                    "NCCL_DEBUG=WARN; `shardpress selftest` on the same nodes tests the links");
  }

  std::vector<int> members;
  Handle<ncclComm_t, ncclCommDestroy> handle;
  std::jthread watch;
};

/// Whether every rank in turn has one share of one size, and they lie end to end.
bool is_all_gather(std::span<const Broadcast> shares, int ranks) {
  const std::span first = shares.front().bytes;
  for (int i = 0; i < std::ssize(shares); ++i) {
    const auto& [owner, bytes] = shares[i];
    if (owner != i || bytes.size() != first.size() ||
        bytes.data() != first.data() + i * first.size())
      return false;
  }
  return std::ssize(shares) == ranks;
}

class NcclLinks final : public Links {
 public:
  NcclLinks(const Cluster& cluster, const Queue& main)
      : main_(main),
        // At normal priority, NCCL's kernels wait behind whole GEMMs, and so do the other ranks.
        queue_(Queue::Use::kMessages),
        communicator_(communicators_.emplace_back(cluster).handle.get()) {}

  ~NcclLinks() override {
    const DeviceCall call;
    static_cast<void>(cudaStreamSynchronize(queue_.get()));
    communicators_.clear();
  }

  void join_group(const Cluster& group) override {
    if (communicator_of(group) == nullptr) communicators_.emplace_back(group);
  }

  Completion broadcast(const Cluster& ranks, std::span<const Broadcast> shares) override {
    ncclComm_t among = communicator_of(ranks);
    if (among == nullptr) return nullptr;
    const Mark done = enqueue([&] {
      if (is_all_gather(shares, ranks.size())) {
        const std::span own = shares[ranks.rank()].bytes;
        return check_nccl(ncclAllGather(own.data(), shares.front().bytes.data(), own.size(),
                                        ncclUint8, among, queue_.get()),
                          "an all-gather");
      }
      constexpr const char* kWhat = "a broadcast";
      check_nccl(ncclGroupStart(), kWhat);
      for (const auto& [owner, bytes] : shares) {
        check_nccl(ncclBroadcast(bytes.data(), bytes.data(), bytes.size(), ncclUint8, owner, among,
                                 queue_.get()),
                   kWhat);
      }
      check_nccl(ncclGroupEnd(), kWhat);
    });
    return [done] { done->hold_later_work(); };
  }

  Completion exchange(const Messages& messages) override {
    const Mark done = enqueue([&] {
      constexpr const char* kWhat = "an exchange";
      check_nccl(ncclGroupStart(), kWhat);
      for (const auto& [peer, bytes] : messages.sends) {
        if (bytes.empty()) continue;
        check_nccl(
            ncclSend(bytes.data(), bytes.size(), ncclUint8, peer, communicator_, queue_.get()),
            kWhat);
      }
      for (const auto& [peer, bytes] : messages.receives) {
        if (bytes.empty()) continue;
        check_nccl(
            ncclRecv(bytes.data(), bytes.size(), ncclUint8, peer, communicator_, queue_.get()),
            kWhat);
      }
      check_nccl(ncclGroupEnd(), kWhat);
    });
    return [done] { done->hold_later_work(); };
  }

  void all_reduce(std::span<Index> values, Reduction reduction) override {
    enqueue([&] {
      check_nccl(ncclAllReduce(values.data(), values.data(), values.size(), ncclInt64,
                               reduction == Reduction::kSum ? ncclSum : ncclMax, communicator_,
                               queue_.get()),
                 "an all-reduce");
    })->hold_later_work();
  }

 private:
  [[nodiscard]] ncclComm_t communicator_of(const Cluster& ranks) const {
    const auto found = std::ranges::find(communicators_, members_of(ranks), &Communicator::members);
    return found != communicators_.end() ? found->handle.get() : nullptr;
  }

  template <class Calls>
  Mark enqueue(const Calls& calls) {
    queue_.follow(main_);
    {
      const DeviceCall call;
      calls();
    }
    Mark done = queue_.mark(main_);
    // The host stays only so far ahead. Else one wait could last for a slow peer's whole pass,
    // which the deadline would take for a hang. The GPU has work left meanwhile.
    if (++messages_ % kMessagesAhead == 0) {
      if (const Mark earlier = std::exchange(pace_, done)) earlier->wait();
    }
    return done;
  }

  static constexpr Index kMessagesAhead = 16;

  const Queue& main_;
  Queue queue_;
  std::deque<Communicator> communicators_;
  /// That of all ranks.
  ncclComm_t communicator_;
  Index messages_ = 0;
  Mark pace_;
};

}  // namespace

std::unique_ptr<Links> link_by_nccl(const Cluster& cluster, const Queue& main) {
  return std::make_unique<NcclLinks>(cluster, main);
}

void forbid_peer_access() {
  ::setenv("NCCL_P2P_DISABLE", "1", 0);
  ::setenv("NCCL_NVLS_ENABLE", "0", 0);
}

std::string describe_nccl() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "asking for the version");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace shardpress::cuda
