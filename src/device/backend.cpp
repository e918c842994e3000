#include "device/backend.h"

namespace shardpress {

void Backend::repeat_gemm(const Gemm& first, Repeats repeats) {
  std::vector<Gemm> gemms(repeats.count, first);
  for (Index i = 0; i < repeats.count; ++i) {
    gemms[i].a.data = first.a.at(0, i * repeats.a_step);
    gemms[i].b.data = first.b.at(0, i * repeats.b_step);
    gemms[i].c.data = first.c.at(0, i * repeats.c_step);
  }
  gemm(gemms);
}

Completion Worker::exchange(Messages messages) const {
  if (messages.sends.empty() && messages.receives.empty()) return [] {};
  for (std::vector<Message>* list : {&messages.sends, &messages.receives}) {
    for (Message& message : *list) message.peer = cluster.rank_in_whole(message.peer);
  }
  return device.exchange(messages);
}

void Worker::all_reduce(std::span<Index> values, Reduction reduction) const {
  if (cluster.size() == 1) return;
  if (cluster.size() == cluster.whole().size()) return device.all_reduce(values, reduction);
  all_reduce_on_host(cluster, device, values, reduction);
}

void all_reduce_on_host(const Cluster& cluster, Backend& device, std::span<Index> values,
                        Reduction reduction) {
  std::vector<Index> own(values.size());
  device.download(values.data(), std::as_writable_bytes(std::span(own)));
  const std::vector<Index> reduced =
      reduction == Reduction::kSum ? cluster.sum(own) : cluster.max(own);
  device.upload(std::as_bytes(std::span(reduced)), values.data());
}

}  // namespace shardpress
