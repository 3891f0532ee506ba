#include "base/core_limits.h"

#include <sched.h>

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <set>
#include <string>
#include <thread>

#include "base/cgroup.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr double kUnlimited = std::numeric_limits<int>::max();

// The cores' worth of time that one cgroup allows, in version 2 or 1.
double quota_of(const fs::path& group) {
  double quota = 0;
  double period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? quota / period : kUnlimited;
}

}  // namespace

int physical_cores(const fs::path& root) {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    return static_cast<int>(std::thread::hardware_concurrency());
  }
  std::set<std::string> cores;  // Each is named by its list of hardware threads.
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) {
      const fs::path folder = root / "sys/devices/system/cpu" / ("cpu" + std::to_string(cpu));
      std::string siblings = std::to_string(cpu);
      std::ifstream(folder / "topology/thread_siblings_list") >> siblings;
      cores.insert(siblings);
    }
  }
  return static_cast<int>(cores.size());
}

int cores_in_quota(const fs::path& root) {
  double quota = kUnlimited;
  std::ifstream groups(root / "proc/self/cgroup");
  std::string id;
  std::string controllers;
  std::string path;
  while (std::getline(groups, id, ':') && std::getline(groups, controllers, ':') &&
         std::getline(groups, path)) {
    for (const fs::path& group : cgroup_folders(root / "sys/fs/cgroup" / controllers, path)) {
      quota = std::min(quota, quota_of(group));
    }
  }
  return static_cast<int>(std::ceil(quota));
}

}  // namespace moerun
