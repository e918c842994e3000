#pragma once

#include <memory>

#include "device/cuda/queue.h"

namespace shardpress::cuda {

/// How the ranks' GPUs talk: `Backend`'s collectives, in the order of the main queue.
class Links {
 public:
  virtual ~Links() = default;
  [[nodiscard]] virtual Completion exchange(const Messages& messages) = 0;
  virtual void all_reduce(std::span<Index> values, Reduction reduction) = 0;
};

/// Collective. From GPU to GPU, beside the main queue's work. No two ranks may share a GPU.
/// A failure in the background ends the process.
[[nodiscard]] std::unique_ptr<Links> link_by_nccl(const Cluster& cluster, const Queue& main);
[[nodiscard]] std::string describe_nccl();

/// Through the host's memory and MPI.
[[nodiscard]] std::unique_ptr<Links> link_by_mpi(const Cluster& cluster, Backend& device);

}  // namespace shardpress::cuda
