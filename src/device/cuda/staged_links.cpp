#include "device/cuda/links.h"

namespace shardpress::cuda {
namespace {

class StagedLinks final : public Links {
 public:
  StagedLinks(const Cluster& cluster, Backend& device) : cluster_(cluster), device_(device) {}

  Completion exchange(const Messages& messages) override {
    // The host copies of the messages: the receives first, then the sends.
    const auto copies = std::make_shared<std::vector<Bytes>>();
    Messages staged;
    for (const Message& message : messages.receives) {
      staged.receives.push_back({message.peer, copies->emplace_back(message.bytes.size())});
    }
    std::span<std::byte> last;
    for (const Message& message : messages.sends) {
      // An all-gather sends the same bytes to every peer, so download them once.
      if (message.bytes.data() != last.data() || message.bytes.size() != last.size() ||
          staged.sends.empty()) {
        last = message.bytes;
        device_.download(last.data(), copies->emplace_back(last.size()));
      }
      staged.sends.push_back({message.peer, copies->back()});
    }
    return [this, copies, receives = messages.receives, arrival = cluster_.exchange(staged)] {
      arrival();
      for (std::size_t i = 0; i < receives.size(); ++i) {
        device_.upload((*copies)[i], receives[i].bytes.data());
      }
    };
  }

  void all_reduce(std::span<Index> values, Reduction reduction) override {
    all_reduce_on_host(cluster_, device_, values, reduction);
  }

 private:
  const Cluster& cluster_;
  Backend& device_;
};

}  // namespace

std::unique_ptr<Links> link_by_mpi(const Cluster& cluster, Backend& device) {
  return std::make_unique<StagedLinks>(cluster, device);
}

}  // namespace shardpress::cuda
