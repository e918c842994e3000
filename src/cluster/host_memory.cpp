#include "cluster/host_memory.h"

#include <fmt/format.h>

#include <cstdlib>
#include <fstream>
#include <limits>
#include "base/strings.h"

namespace shardpress {
namespace {

constexpr Index kKibibyte = 1024;
constexpr Index kMebibyte = kKibibyte * kKibibyte;
constexpr const char* kWholeNode = "node";

// The number after `label` in a file, or the file's first word if `label` is empty.
std::optional<Index> number_in(const Path& path, const std::string& label = "") {
  std::ifstream file(path);
  for (std::string word; word != label && file >> word;) {
  }
  Index number = 0;
  return file >> number ? std::optional(number) : std::nullopt;
}

Index number_from(const char* variable) {
  const char* text = std::getenv(variable);
  return text == nullptr ? 0 : std::strtoll(text, nullptr, 10);
}

// An ancestor cgroup's limit holds too. In a container, the mount's root is a nested cgroup.
void add_cgroups(const Path& mount, Path group, const char* file,
                 std::vector<MemoryLimit>& limits) {
  for (group = group.relative_path();; group = group.parent_path()) {
    if (const std::optional<Index> bytes = number_in(mount / group / file)) {
      limits.push_back({*bytes, "the cgroup's limit", mount / group});
    }
    if (group.empty()) return;
  }
}

}  // namespace

std::vector<MemoryLimit> find_memory_limits(const Path& root) {
  std::vector<MemoryLimit> limits;
  std::ifstream groups(root / "proc/self/cgroup");
  for (std::string line; std::getline(groups, line);) {
    const Path group = line.substr(line.find(':', line.find(':') + 1) + 1);
    if (line.starts_with("0::")) {
      add_cgroups(root / "sys/fs/cgroup", group, "memory.max", limits);
    } else if (line.find(":memory:") != line.npos) {
      add_cgroups(root / "sys/fs/cgroup/memory", group, "memory.limit_in_bytes", limits);
    }
  }
  Index mebibytes = number_from("SLURM_MEM_PER_NODE");
  if (mebibytes == 0)
    mebibytes = number_from("SLURM_MEM_PER_CPU") * number_from("SLURM_CPUS_ON_NODE");
  if (mebibytes > 0) limits.push_back({mebibytes * kMebibyte, "Slurm's allocation", kWholeNode});

  if (const auto kibibytes = number_in(root / "proc/meminfo", "MemAvailable:")) {
    limits.push_back({*kibibytes * kKibibyte, "the node's available memory", kWholeNode});
  }
  return limits;
}

MemoryShare share_of_memory(const std::vector<MemoryLimit>& limits,
                            const std::function<Index(const MemoryLimit&)>& sharers) {
  MemoryShare least{std::numeric_limits<Index>::max() / 2, "no limit was found"};
  for (const MemoryLimit& limit : limits) {
    const Index ranks = sharers(limit);
    // The last tenth is for the launcher, the kernel's tables, and dirty pages of files.
    const Index bytes = limit.bytes / ranks / 10 * 9;
    if (bytes >= least.bytes) continue;
    least = {bytes,
             fmt::format("nine tenths of {} of {}{}", limit.source, format_bytes(limit.bytes),
                         ranks > 1 ? fmt::format(", shared by {} ranks", ranks) : "")};
  }
  return least;
}

MemoryShare share_of_memory(const Cluster& cluster) {
  const std::vector<MemoryLimit> limits = find_memory_limits("/");
  const auto key = [](const MemoryLimit& limit) {
    return fmt::format("\n{} {}\n", Cluster::host(), limit.scope);
  };
  std::string keys;
  for (const MemoryLimit& limit : limits) keys += key(limit);
  const std::vector<std::string> all = cluster.gather_text(keys);
  return share_of_memory(limits, [&](const MemoryLimit& limit) {
    return std::ranges::count_if(
        all, [own = key(limit)](const std::string& each) { return each.find(own) != each.npos; });
  });
}

// Not from getrusage, whose figure includes the process that started this one.
std::optional<Index> peak_memory() {
  const std::optional<Index> kibibytes = number_in("/proc/self/status", "VmHWM:");
  return kibibytes ? std::optional(*kibibytes * kKibibyte) : std::nullopt;
}

}  // namespace shardpress
