#include "device/cuda/neighbours.h"

#include <fmt/core.h>

#include <cstdlib>

#include "device/buffer.h"

namespace shardpress::cuda {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

Neighbours meet_neighbours(const Cluster& cluster, const Gpu& gpu) {
  const auto alike_on_node = [&](const std::string& trait) -> Index {
    const std::string name = Cluster::host() + " " + trait;
    return std::ranges::count(cluster.gather_text(name), name);
  };
  Neighbours neighbours{.sharers = alike_on_node(gpu.pci_address + gpu.uuid)};
  const Index on_card = alike_on_node(gpu.pci_address);
  // Different cards under one number: each rank's control group hides the others' GPUs.
  const Index on_number =
      alike_on_node(fmt::format("{} {}", gpu.index, variable("CUDA_VISIBLE_DEVICES")));
  const Index isolated = on_number > on_card && variable("NCCL_P2P_DISABLE") != "1" ? 1 : 0;

  const std::vector<Index> worst = cluster.max({on_card, isolated});
  if (worst[0] > 1) {
    neighbours.against_nccl = fmt::format(
        "up to {} ranks share a GPU, which NCCL does not allow, so messages go through the host "
        "and MPI; one rank per GPU is faster",
        worst[0]);
  } else if (worst[1] != 0) {
    neighbours.against_nccl =
        "a node's ranks are shut out of each other's GPUs, which breaks NCCL's direct links, so "
        "messages go through the host and MPI; for full speed, give srun "
        "--gres-flags=allow-task-sharing, or --gpus-per-node in place of --gpus-per-task";
  }
  return neighbours;
}

void try_links(Worker worker) {
  const int ranks = worker.cluster.size();
  const Buffer own(worker.device, std::vector<Index>{1});
  const Buffer all(worker.device, std::vector<Index>(ranks, 0));
  Messages messages;
  for (int peer = 0; peer < ranks; ++peer) {
    messages.sends.push_back({peer, std::as_writable_bytes(own.span())});
    messages.receives.push_back({peer, std::as_writable_bytes(all.span().subspan(peer, 1))});
  }
  worker.device.exchange(messages)();
  worker.all_reduce(all.span(), Reduction::kSum);
  worker.device.mark()->wait();
}

}  // namespace shardpress::cuda
