#include "device/select.h"

#include "device/cpu/cpu_backend.h"
#include "device/gpu_evidence.h"
#include "device/module.h"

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

}  // namespace

std::unique_ptr<Backend> select_backend(const DeviceRequest& request, const Cluster& cluster,
                                        Log& log) {
  cluster.require_equal(request.choice, {"--device", "differs between the ranks",
                                         "give every rank the same command"});
  if (request.choice == "cuda" || (request.choice == "auto" && agree_on_cuda(cluster, log))) {
    OpenBackend* open = cluster.agreed([] { return load_cuda_module().open; });
    return std::unique_ptr<Backend>(open(cluster, request, log));
  }
  if (request.memory) log.info("--device-memory has no effect on the CPU");
  return make_cpu_backend(cluster, request.threads);
}

}  // namespace shardpress
