#include <fmt/core.h>
#include <nccl.h>

#include <condition_variable>
#include <cstdlib>
#include <mutex>
#include <thread>

#include "device/cuda/links.h"

namespace shardpress::cuda {
namespace {

constexpr std::chrono::milliseconds kWatchInterval{200};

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
  check_nccl(ncclCommInitRank(&communicator, cluster.size(), id.front(), cluster.rank()),
             "connecting the ranks");
  return communicator;
}

class NcclLinks final : public Links {
 public:
  NcclLinks(const Cluster& cluster, const Queue& main)
      : main_(main),
        // At normal priority, NCCL's kernels wait behind whole GEMMs, and so do the other ranks.
        queue_(Queue::Priority::kHigh),
        own_name_(cluster.describe_rank()),
        communicator_(connect(cluster)),
        watchdog_([this](const std::stop_token& stop) { watch(stop); }) {}

  ~NcclLinks() override {
    static_cast<void>(cudaStreamSynchronize(queue_.get()));
    watchdog_.request_stop();
    watchdog_.join();
    ncclCommDestroy(communicator_);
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
  template <class Calls>
  Mark enqueue(const Calls& calls) {
    queue_.follow(main_);
    calls();
    return queue_.mark(main_);
  }

  // When a link fails, NCCL's kernels wait for ever, and so does a host that waits for them. Even
  // ncclCommAbort may wait, for ranks that have seen no failure. So this ends the process, and the
  // launcher ends the others.
  void watch(const std::stop_token& stop) const {
    std::mutex unused;
    std::unique_lock asleep(unused);
    std::condition_variable_any sleep;
    ncclResult_t state = ncclSuccess;
    while (state == ncclSuccess || state == ncclInProgress) {
      sleep.wait_for(asleep, stop, kWatchInterval, [] { return false; });
      if (stop.stop_requested()) return;
      const ncclResult_t status = ncclCommGetAsyncError(communicator_, &state);
      if (status != ncclSuccess) state = status;
    }
    const RunError error(
        own_name_ + ": NCCL",
        "a message between GPUs failed: " + describe_failure(state, communicator_),
        "look for a rank or node that failed first, and for details run again with "
        "NCCL_DEBUG=WARN; `shardpress selftest` on the same nodes tests the links");
    print_error(error.what());
    std::_Exit(static_cast<int>(error.code()));
  }

  const Queue& main_;
  Queue queue_;
  std::string own_name_;
  ncclComm_t communicator_;
  std::jthread watchdog_;
};

}  // namespace

std::unique_ptr<Links> link_by_nccl(const Cluster& cluster, const Queue& main) {
  return std::make_unique<NcclLinks>(cluster, main);
}

std::string describe_nccl() {
  int version = 0;
  check_nccl(ncclGetVersion(&version), "asking for the version");
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace shardpress::cuda
