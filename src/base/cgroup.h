#pragma once

#include <filesystem>
#include <vector>

namespace moerun {

// The folders whose limits apply to a cgroup, from the top of its mount down to its own. The top
// counts because a container mounts its own group there, whatever its path is called.
inline std::vector<std::filesystem::path> cgroup_folders(const std::filesystem::path& mount,
                                                         const std::filesystem::path& group) {
  std::vector<std::filesystem::path> folders{mount};
  for (const std::filesystem::path& name : group.relative_path()) {
    folders.push_back(folders.back() / name);
  }
  return folders;
}

}  // namespace moerun
