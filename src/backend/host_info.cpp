#include "backend/host_info.h"

#include <unistd.h>

#include <algorithm>
#include <array>
#include <fstream>
#include <optional>
#include <sstream>
#include <string_view>

#include "base/cgroup.h"
#include "base/thread_pool.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

struct CgroupFiles {
  std::string_view marker;  // Comes before the group's path in /proc/self/cgroup.
  std::string_view mount;
  std::string_view limit;
  std::string_view usage;
  std::string_view stat_prefix;  // Of the lines of memory.stat that count subgroups too.
};

constexpr std::array<CgroupFiles, 2> kCgroupVersions{{
    {":memory:/", "sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes",
     "total_"},
    {"0::/", "sys/fs/cgroup", "memory.max", "memory.current", ""},
}};

// The rest of the first line that holds the marker.
std::optional<std::string> text_after(const fs::path& path, std::string_view marker) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    if (const std::size_t at = line.find(marker); at != std::string::npos) {
      return line.substr(at + marker.size());
    }
  }
  return std::nullopt;
}

// The number on the line that starts with the label. A limit of "max" is no number.
std::optional<std::int64_t> number_in(const fs::path& path, std::string_view label = "") {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::int64_t number = 0;
    if (line.starts_with(label) && std::istringstream(line.substr(label.size())) >> number) {
      return number;
    }
  }
  return std::nullopt;
}

std::optional<std::int64_t> room_in_cgroup(const fs::path& folder, const CgroupFiles& files) {
  std::optional<std::int64_t> limit = number_in(folder / files.limit);
  // Past this one the kernel does not kill, but it throttles so that a load crawls.
  if (const std::optional<std::int64_t> high = number_in(folder / "memory.high")) {
    limit = std::min(*high, limit.value_or(*high));
  }
  if (!limit) {
    return std::nullopt;
  }
  std::int64_t used = number_in(folder / files.usage).value_or(0);
  for (const char* cached : {"active_file ", "inactive_file "}) {
    used -= number_in(folder / "memory.stat", std::string(files.stat_prefix) + cached).value_or(0);
  }
  return *limit - std::clamp<std::int64_t>(used, 0, *limit);
}

// `ulimit -v` and `ulimit -d` count what is mapped, whether or not it is ever touched.
struct MappingLimit {
  std::string_view limit;  // Its line in /proc/self/limits.
  std::string_view usage;  // In /proc/self/status, in kB.
};

constexpr std::array<MappingLimit, 2> kMappingLimits{{
    {"Max address space", "VmSize:"},
    {"Max data size", "VmData:"},
}};

// What no memory plan counts: the tokenizer and the heap, and each thread's stack.
std::int64_t unplanned_mappings() {
  constexpr std::int64_t kHeapBytes = 192 << 20;
  constexpr std::int64_t kStackBytes = 8 << 20;
  constexpr int kServerThreads = 6;
  return kHeapBytes + kStackBytes * (default_thread_count() + kServerThreads);
}

std::optional<std::int64_t> room_under(const MappingLimit& lines, const fs::path& root) {
  const std::optional<std::int64_t> limit = number_in(root / "proc/self/limits", lines.limit);
  if (!limit) {
    return std::nullopt;
  }
  const std::int64_t used = number_in(root / "proc/self/status", lines.usage).value_or(0) * 1024;
  return std::max<std::int64_t>(*limit - used - unplanned_mappings(), 0);
}

}  // namespace

std::string processor_name(const fs::path& root) {
  return text_after(root / "proc/cpuinfo", "model name\t: ").value_or("CPU");
}

std::int64_t free_host_bytes(const fs::path& root) {
  const std::optional<std::int64_t> available_kb =
      number_in(root / "proc/meminfo", "MemAvailable:");
  std::int64_t bytes =
      available_kb ? *available_kb * 1024 : sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE);
  for (const CgroupFiles& files : kCgroupVersions) {
    const fs::path group = text_after(root / "proc/self/cgroup", files.marker).value_or("");
    for (const fs::path& folder : cgroup_folders(root / files.mount, group)) {
      bytes = std::min(bytes, room_in_cgroup(folder, files).value_or(bytes));
    }
  }
  for (const MappingLimit& lines : kMappingLimits) {
    bytes = std::min(bytes, room_under(lines, root).value_or(bytes));
  }
  return bytes;
}

std::int64_t peak_resident_bytes() {
  return number_in("/proc/self/status", "VmHWM:").value_or(0) * 1024;
}

}  // namespace moerun
