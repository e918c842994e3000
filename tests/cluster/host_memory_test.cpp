#include "cluster/host_memory.h"
#include <gmock/gmock.h>
#include <filesystem>
#include "support/helpers.h"

namespace shardpress {
namespace {

class HostMemory : public testing::Test {
 protected:
  void write(const Path& name, const std::string& text) const {
    std::filesystem::create_directories((root.path() / name).parent_path());
    write_file(root.path() / name, text);
  }

  // With four ranks on the node, of which two share each cgroup.
  [[nodiscard]] MemoryShare share() const {
    return share_of_memory(find_memory_limits(root.path()),
                           [](const MemoryLimit& limit) { return limit.scope == "node" ? 4 : 2; });
  }

  TemporaryFolder root;
};

TEST_F(HostMemory, IsTheNodesWhereTheCgroupHasNoLimit) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "max\n");
  write("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 100 kB\nMemAvailable: 4000 kB\n");
  EXPECT_EQ(share().bytes, 921'600);
}

TEST_F(HostMemory, KeepsToTheLimitOfAnAncestor) {
  write("proc/self/cgroup", "0::/job/step\n");
  write("sys/fs/cgroup/job/step/memory.max", "9000000\n");
  write("sys/fs/cgroup/job/memory.max", "2000000\n");
  EXPECT_EQ(share().bytes, 900'000);
  EXPECT_EQ(share().reason, "nine tenths of the cgroup's limit of 2.0 MB, shared by 2 ranks");
}

TEST_F(HostMemory, ReadsTheFirstVersionOfCgroupsInAContainer) {
  write("proc/self/cgroup", "5:cpu,cpuacct:/elsewhere\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "1000000\n");
  EXPECT_EQ(share().bytes, 450'000);
}

}  // namespace

}  // namespace shardpress
