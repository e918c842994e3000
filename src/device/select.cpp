#include "device/select.h"

#include <fmt/format.h>

#include <cstdlib>

#include "device/cpu/cpu_backend.h"
#include "device/gpu_evidence.h"
#include "device/lockstep.h"
#include "device/module.h"
#include "device/profiler.h"

namespace shardpress {
namespace {

bool agree_on_cuda(const Cluster& cluster, Log& log) {
  const GpuEvidence own = find_gpu_evidence("/");
  const std::vector<int> expected = cluster.concatenate(std::vector{own.expected ? 1 : 0});
  const std::vector<std::string> reasons = cluster.gather_text(own.reason);
  const std::vector<std::string> names = cluster.gather_text(cluster.describe_rank());
  const auto first = std::ranges::find(expected, 1);
  if (first == expected.end()) {
    log.info("--device auto chose the CPU, because " + reasons.front());
    return false;
  }
  const auto rank = first - expected.begin();
  const bool unanimous = std::ranges::count(expected, 1) == cluster.size();
  log.info("--device auto chose CUDA, because " + (unanimous ? "" : "for " + names[rank] + ", ") +
           reasons[rank]);
  return true;
}

// Collective.
std::unique_ptr<Backend> profiled_if_asked(std::unique_ptr<Backend> device,
                                           const Cluster& cluster) {
  const char* prefix = std::getenv("SHARDPRESS_PROFILE");
  return cluster.agreed([&] {
    if (prefix == nullptr || *prefix == '\0') return std::move(device);
    return profiled(std::move(device), fmt::format("{}.{}.json", prefix, cluster.rank()));
  });
}

}  // namespace

std::unique_ptr<Backend> select_backend(const DeviceRequest& request, const Cluster& cluster,
                                        Log& log) {
  cluster.require_equal(request.choice, {"--device", "differs between the ranks",
                                         "give every rank the same command"});
  if (request.choice == "cuda" || (request.choice == "auto" && agree_on_cuda(cluster, log))) {
    OpenBackend* open = cluster.agreed([] { return load_cuda_module().open; });
    return in_lockstep(
        profiled_if_asked(std::unique_ptr<Backend>(open(cluster, request, log)), cluster));
  }
  if (request.memory) log.info("--device-memory has no effect on the CPU");
  return profiled_if_asked(make_cpu_backend(cluster, request.threads), cluster);
}

}  // namespace shardpress
