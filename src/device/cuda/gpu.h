#pragma once

#include <string>

#include "base/range.h"

namespace shardpress::cuda {

struct Gpu {
  /// Among those that this process sees.
  int index;
  int visible;
  std::string name;
  /// The major number of its compute capability.
  int generation;
  int multiprocessors;
  /// The same for all processes that use the card, whatever each of them sees.
  std::string pci_address;
  /// Tells the MIG instances of one card apart.
  std::string uuid;
};

/// Makes a GPU current: the visible ones go to a node's ranks in turn, so a rank that was bound to
/// one takes that. Throws `InputError` if there is none, or if it cannot run this build.
[[nodiscard]] Gpu take_gpu(int rank_on_node);

/// "runtime 13.0".
[[nodiscard]] std::string describe_runtime();

/// Of the current GPU.
[[nodiscard]] Index free_bytes();

}  // namespace shardpress::cuda
