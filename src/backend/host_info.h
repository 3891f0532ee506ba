// What Linux says about the machine.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>

namespace moerun {

// `root` holds proc/ and sys/.
std::string processor_name(const std::filesystem::path& root = "/");

// The bytes that this process can still take, within the machine, each cgroup above it and its own
// limits. Cached files count as free, since the kernel gives them up.
std::int64_t free_host_bytes(const std::filesystem::path& root = "/");

// Of this program alone, where getrusage would count what its parent held before the exec.
std::int64_t peak_resident_bytes();

}  // namespace moerun
