#pragma once

// Runs a kernel's threads: block after block and warp after warp, each until it has to wait.

#include <vector_types.h>

#include <array>
#include <cstdint>

namespace emulation {

constexpr int kWarpSize = 32;

/// The built-in variables of the thread that is running.
struct Builtins {
  uint3 thread_index;
  uint3 block_index;
  dim3 block_size;
  dim3 grid_size;
};
extern Builtins builtins;

/// A kernel with its arguments.
class KernelCall {
 public:
  virtual ~KernelCall() = default;
  virtual void run_thread() const = 0;
};

/// Where in the source a thread waits.
struct Site {
  const char* file;
  int line;

  constexpr Site(const char* in = __builtin_FILE(), int at = __builtin_LINE())
      : file(in), line(at) {}
};

void wait_for_block(Site site);
void wait_for_warp(unsigned mask, Site site);
/// What a lane gives to an instruction that its whole warp executes.
using Offer = std::array<std::uint64_t, 3>;
/// All lanes' offers, which last until this thread waits again.
[[nodiscard]] const std::array<Offer, kWarpSize>& offer_in_warp(const Offer& own, Site site);
/// The `value` of lane `source` of this thread's warp.
[[nodiscard]] std::uint64_t exchange_in_warp(unsigned mask, std::uint64_t value, int source,
                                             Site site);
[[nodiscard]] int lane_in_warp();
[[nodiscard]] int thread_in_block();

/// Prepares for the blocks of one launch.
void begin_grid(const KernelCall& call, dim3 grid_size, dim3 block_size, bool reversed);
/// Returns whether any thread waited for another.
bool run_block(uint3 index);

}  // namespace emulation
