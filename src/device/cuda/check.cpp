#include "device/cuda/check.h"

#include <fmt/format.h>

#include <utility>

#include "cluster/cluster.h"

namespace shardpress::cuda {

void fail(const char* what, const std::string& cause) {
  throw Fault("GPU", fmt::format("{} failed: {}", what, cause),
              "run `shardpress selftest` on this node; if that passes, report this with the "
              "command that was run");
}

void fail_for_memory(const std::string& cause) {
  throw RunError("device memory", cause,
                 "end other programs on this GPU, give a lower --device-memory so that more "
                 "activations live on the host, or spread the job over more GPUs");
}

void check(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  if (status == cudaErrorMemoryAllocation) fail_for_memory(fmt::format("ran out while {}", what));
  fail(what, fmt::format("{} ({})", cudaGetErrorString(status), cudaGetErrorName(status)));
}

void check_earlier_work() { check(cudaPeekAtLastError(), "earlier work on the GPU"); }

int as_int(Index value, const char* what) {
  if (!std::in_range<int>(value)) fail(what, fmt::format("a size of {} exceeds 32 bits", value));
  return static_cast<int>(value);
}

}  // namespace shardpress::cuda
