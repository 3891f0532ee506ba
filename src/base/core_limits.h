// What bounds the cores of this process. `root` holds proc/ and sys/.
#pragma once

#include <filesystem>

namespace moerun {

// Those with a hardware thread in the calling thread's affinity mask.
int physical_cores(const std::filesystem::path& root = "/");

// The tightest quota of time among its cgroups and their ancestors, rounded up to whole cores.
// Without one, the largest int.
int cores_in_quota(const std::filesystem::path& root = "/");

}  // namespace moerun
