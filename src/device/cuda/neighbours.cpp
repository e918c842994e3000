#include "device/cuda/neighbours.h"

#include <fmt/format.h>

#include <cstdlib>
#include <map>
#include <numeric>
#include <sstream>

#include "base/strings.h"
#include "device/buffer.h"

namespace shardpress::cuda {
namespace {

std::string variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

}  // namespace

int choose_gpu(const Cluster& cluster) {
  std::vector<std::vector<std::string>> seen;
  for (const std::string& text : cluster.gather_text(join(cluster.agreed(list_gpus), " "))) {
    std::istringstream words(text);
    std::vector<std::string>& cards = seen.emplace_back();
    for (std::string card; words >> card;) cards.push_back(card);
  }
  // Ranks may see different cards, so those with the least choice go first.
  std::vector<int> order(seen.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, {}, [&](int rank) { return seen[rank].size(); });
  std::map<std::string, int> users;
  int own = 0;
  for (const int rank : order) {
    const auto card = std::ranges::min_element(
        seen[rank], {}, [&](const std::string& each) { return users[each]; });
    ++users[*card];
    if (rank == cluster.rank()) own = static_cast<int>(card - seen[rank].begin());
  }
  return own;
}

Neighbours meet_neighbours(const Cluster& cluster, const Gpu& gpu) {
  const auto alike_on_node = [&](const std::string& trait) -> Index {
    const std::string name = Cluster::host() + " " + trait;
    return std::ranges::count(cluster.gather_text(name), name);
  };
  // NCCL takes ranks with different host ids to be on different nodes.
  const std::string host_id = variable("NCCL_HOSTID");
  const Index sharers = alike_on_node(gpu.pci_address + gpu.uuid);
  const Index on_card = alike_on_node(host_id + " " + gpu.pci_address);
  // Different cards under one number: each rank's control group hides the others' GPUs.
  const Index on_number =
      alike_on_node(fmt::format("{} {} {}", host_id, gpu.index, variable("CUDA_VISIBLE_DEVICES")));
  const std::vector<Index> worst = cluster.max({on_card, on_number > on_card ? 1 : 0});
  return {sharers, worst[0], worst[1] != 0};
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
  try_broadcast(worker);
}

void try_broadcast(Worker worker) {
  const Buffer all(worker.device, std::vector<Index>(worker.cluster.size(), 0));
  std::vector<Broadcast> shares;
  shares.reserve(worker.cluster.size());
  for (int owner = 0; owner < worker.cluster.size(); ++owner)
    shares.push_back({owner, std::as_writable_bytes(all.span().subspan(owner, 1))});
  worker.broadcast(shares)();
  worker.device.mark()->wait();
}

}  // namespace shardpress::cuda
