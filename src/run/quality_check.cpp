#include "run/quality_check.h"

#include <nlohmann/json.hpp>

#include "base/strings.h"
#include "report/quality.h"

namespace shardpress {
namespace {

// A config.json among the staged files would mark them as half published.
void link_as_model(const StagedOutput& output, const Path& folder) {
  std::filesystem::create_directory(folder);
  for (const auto& [name, record] : output.weights) {
    const Path file = output.folder / name;
    std::error_code no_hard_links;
    std::filesystem::create_hard_link(file, folder / name, no_hard_links);
    if (no_hard_links)
      std::filesystem::create_symlink(file.lexically_relative(folder), folder / name);
  }
  for (const auto& [name, text] : output.texts) write_file(folder / name, text);
  write_file(folder / kConfigName, output.config);
}

Json measure(Worker worker, const Job& job, const Plan& plan, const StagedOutput& output,
             const Path& folder, MemoryPools pools, Log& log) {
  const Cluster& cluster = worker.cluster;
  cluster.together([&] {
    if (cluster.is_root()) link_as_model(output, folder);
  });
  const StoredModel written = cluster.agreed([&] { return StoredModel(folder); });
  const StoredModel source = cluster.agreed([&] { return StoredModel(job.model); });
  return scores_as_json(evaluate(worker, {&written, &source}, plan.scored, std::move(pools), log));
}

}  // namespace

Path folder_to_check(const Path& temp_folder) { return temp_folder / "output"; }

Json check_quality(Worker worker, const Job& job, const Plan& plan, const StagedOutput& output,
                   const Path& temp_folder, MemoryPools pools, Log& log) {
  const Stopwatch watch;
  log.info("comparing the output with the source on " + counted(std::ssize(plan.scored), "sample"));
  try {
    Json quality =
        measure(worker, job, plan, output, folder_to_check(temp_folder), std::move(pools), log);
    quality.update({{"held_out", !job.quality_check.value().data}, {"seconds", watch.seconds()}});
    return quality;
  } catch (const AgreedError& error) {
    if (error.code() == ExitCode::kStopped) throw;
    throw AgreedError(ExitCode::kFailed,
                      error.what() + std::string("; or add --set eval.skip=true, which keeps the "
                                                 "work and publishes it unmeasured"));
  }
}

}  // namespace shardpress
