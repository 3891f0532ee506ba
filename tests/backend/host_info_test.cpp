// Facts about the machine, read from a made-up /proc and /sys.
#include "backend/host_info.h"

#include <gtest/gtest.h>
#include <sched.h>

#include "base/core_limits.h"
#include "base/scratch_folder.h"

namespace moerun {
namespace {

class HostInfo : public testing::Test, protected fixtures::Folder {
 protected:
  HostInfo() { write("proc/meminfo", "MemTotal: 9000 kB\nMemAvailable:    8000 kB\n"); }

  const std::filesystem::path& root = path();
};

TEST_F(HostInfo, NamesTheProcessor) {
  write("proc/cpuinfo", "processor\t: 0\nmodel\t\t: 17\nmodel name\t: Chip 9000 @ 3GHz\n");
  EXPECT_EQ(processor_name(root), "Chip 9000 @ 3GHz");
}

TEST_F(HostInfo, TheTightestCgroupBoundsFreeMemory) {
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/memory.max", "max\n");
  EXPECT_EQ(free_host_bytes(root), 8000 * 1024);
  write("sys/fs/cgroup/outer/memory.max", "5000\n");
  write("sys/fs/cgroup/outer/memory.current", "3000\n");
  write("sys/fs/cgroup/outer/memory.stat", "anon 2700\ninactive_file 100\nactive_file 200\n");
  EXPECT_EQ(free_host_bytes(root), 2300);
}

TEST_F(HostInfo, TheLowerOfACgroupsTwoLimitsCounts) {
  write("proc/self/cgroup", "0::/\n");
  write("sys/fs/cgroup/memory.max", "max\n");
  write("sys/fs/cgroup/memory.high", "4000\n");
  EXPECT_EQ(free_host_bytes(root), 4000);
  write("sys/fs/cgroup/memory.max", "3000\n");
  EXPECT_EQ(free_host_bytes(root), 3000);
  write("sys/fs/cgroup/memory.high", "2000\n");
  EXPECT_EQ(free_host_bytes(root), 2000);
}

TEST_F(HostInfo, LimitsOnMappingsBoundFreeMemory) {
  write("proc/meminfo", "MemAvailable: 90000000 kB\n");
  write("proc/self/status", "VmSize:\t 3000 kB\nVmData:\t 1000 kB\n");
  const auto free_under = [&](const std::string& data, const std::string& addresses) {
    write("proc/self/limits", "Max data size   " + data + " unlimited bytes\nMax address space " +
                                  addresses + " unlimited bytes\n");
    return free_host_bytes(root);
  };
  EXPECT_EQ(free_under("unlimited", "unlimited"), 90'000'000LL * 1024);
  EXPECT_EQ(free_under("unlimited", "1000"), 0);
  const std::int64_t by_addresses = free_under("unlimited", "20000000000");
  EXPECT_LT(by_addresses, 20'000'000'000 - 3000 * 1024);
  EXPECT_EQ(free_under("20000000000", "unlimited"), by_addresses + 2000 * 1024);
}

TEST_F(HostInfo, ReadsAContainersOldCgroup) {
  write("proc/self/cgroup", "5:cpu:/\n4:memory:/docker/abc\n");
  write("sys/fs/cgroup/memory/memory.limit_in_bytes", "4096\n");
  write("sys/fs/cgroup/memory/memory.usage_in_bytes", "1096\n");
  write("sys/fs/cgroup/memory/memory.stat", "active_file 1\ntotal_active_file 50\n");
  EXPECT_EQ(free_host_bytes(root), 3050);
}

TEST_F(HostInfo, TheTightestCgroupBoundsTheCores) {
  write("proc/self/cgroup", "0::/outer/inner\n");
  write("sys/fs/cgroup/outer/inner/cpu.max", "max 100000\n");
  EXPECT_EQ(cores_in_quota(root), std::numeric_limits<int>::max());
  write("sys/fs/cgroup/outer/cpu.max", "250000 100000\n");
  EXPECT_EQ(cores_in_quota(root), 3);
  write("sys/fs/cgroup/outer/inner/cpu.max", "10000 50000\n");
  EXPECT_EQ(cores_in_quota(root), 1);
}

TEST_F(HostInfo, ReadsAContainersOldQuota) {
  write("proc/self/cgroup", "5:memory:/docker/abc\n4:cpu,cpuacct:/docker/abc\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_period_us", "100000\n");
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "-1\n");
  EXPECT_EQ(cores_in_quota(root), std::numeric_limits<int>::max());
  write("sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us", "400000\n");
  EXPECT_EQ(cores_in_quota(root), 4);
}

TEST_F(HostInfo, HardwareThreadsOfOneCoreCountOnce) {
  cpu_set_t allowed;
  ASSERT_EQ(sched_getaffinity(0, sizeof allowed, &allowed), 0);
  EXPECT_EQ(physical_cores(root), CPU_COUNT(&allowed));
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) {
      const std::string folder = "sys/devices/system/cpu/cpu" + std::to_string(cpu);
      write(folder + "/topology/thread_siblings_list", "0-1023\n");
    }
  }
  EXPECT_EQ(physical_cores(root), 1);
}

}  // namespace
}  // namespace moerun
