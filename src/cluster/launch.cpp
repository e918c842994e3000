#include "cluster/launch.h"

#include <fmt/format.h>
#include <sched.h>

#include <array>
#include <charconv>
#include <cstdlib>
#include <future>
#include <map>

#include "base/strings.h"

namespace shardpress {
namespace {

std::optional<int> number_in_variable(const char* variable) {
  const char* text = std::getenv(variable);
  int number = 0;
  if (text == nullptr || std::from_chars(text, text + std::strlen(text), number).ec != std::errc())
    return std::nullopt;
  return number;
}

bool is_set(const char* variable) { return std::getenv(variable) != nullptr; }

int allowed_cores() {
  cpu_set_t cores;
  CPU_ZERO(&cores);
  ::sched_getaffinity(0, sizeof cores, &cores);
  return CPU_COUNT(&cores);
}

// Counts the cgroup's cores: a thread that asks for all gets them, however its process is bound.
int allocated_cores() {
  const auto ask_for_all = [] {
    cpu_set_t all;
    std::memset(&all, 0xFF, sizeof all);
    ::sched_setaffinity(0, sizeof all, &all);
    return allowed_cores();
  };
  const int cores = std::async(std::launch::async, ask_for_all).get();
  return std::min(cores, number_in_variable("SLURM_CPUS_ON_NODE").value_or(cores));
}

}  // namespace

bool started_by_launcher() {
  constexpr std::array kSigns{"OMPI_COMM_WORLD_SIZE", "PMIX_RANK", "PMI_RANK", "PALS_RANKID"};
  return std::ranges::any_of(kSigns, is_set) ||
         number_in_variable("SLURM_STEP_NUM_TASKS").value_or(1) > 1;
}

// Only a warning, since a site can build Open MPI for Slurm's older interfaces.
void warn_if_mpi_may_not_start() {
  if (!is_set("SLURM_STEP_NUM_TASKS") || number_in_variable("SLURM_PROCID") != 0 ||
      is_set("PMIX_RANK") || is_set("OMPI_COMM_WORLD_SIZE") ||
      !Cluster::library().starts_with("Open MPI")) {
    return;
  }
  Log(true).warn(
      "srun started these ranks without PMIx, which Open MPI usually needs; if it fails to start, "
      "use `srun --mpi=pmix`, or mpirun");
}

void check_ranks_are_joined(const Cluster& cluster) {
  // The innermost launcher comes first.
  for (const char* variable : {"OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS"}) {
    const std::optional<int> started = number_in_variable(variable);
    if (!started) continue;
    if (*started <= 1 || cluster.size() > 1) return;
    throw InputError(
        "the launch",
        fmt::format("made {} separate jobs of one rank: {} is {}, but {} sees only this process",
                    *started, variable, *started, Cluster::library()),
        fmt::format("use that library's own mpirun, or `srun --mpi=pmix`; if you do want separate "
                    "jobs, unset {}",
                    variable));
  }
}

void warn_of_idle_cores(const Cluster& cluster, int threads, Log& log) {
  if (!started_by_launcher()) return;
  struct Cores {
    int used;
    int allowed;
    int allocated;
  };
  const std::vector<std::string> hosts = cluster.gather_text(Cluster::host());
  const std::vector all =
      cluster.concatenate(std::vector{Cores{threads, allowed_cores(), allocated_cores()}});
  std::map<std::string, int> used;
  for (std::size_t rank = 0; rank < all.size(); ++rank) used[hosts[rank]] += all[rank].used;
  for (std::size_t rank = 0; rank < all.size(); ++rank) {
    const Cores own = all[rank];
    if (std::max(own.allowed, used[hosts[rank]]) >= own.allocated) continue;
    log.warn(fmt::format(
        "rank {} is bound to {}, and the ranks on {} use only {} of its {}; give mpirun "
        "`--bind-to none`, or srun `--cpus-per-task`",
        rank, counted(own.allowed, "core"), hosts[rank], used[hosts[rank]], own.allocated));
    return;
  }
}

void warn_of_idle_tasks(Log& log) {
  const int tasks = number_in_variable("SLURM_NTASKS").value_or(1);
  if (tasks <= 1 || started_by_launcher()) return;
  log.warn(
      fmt::format("Slurm has allocated {} tasks, and this runs as one; start it with `srun "
                  "--mpi=pmix`, or mpirun",
                  tasks));
}

}  // namespace shardpress
