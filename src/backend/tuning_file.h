// The file in which `tune` keeps the crossovers of each device. README.md has its format.
#pragma once

#include <filesystem>
#include <optional>

#include "backend/device.h"
#include "backend/kernel_choice.h"

namespace moerun {

// moerun/tuning.json in $XDG_CONFIG_HOME, or in ~/.config. Empty if there is no home folder.
std::filesystem::path tuning_file_path();

// The device's policy, with what the file holds for it at the tier that applies. The file need not
// exist. Throws an Error that names it if it is damaged, or if that entry has a bad value.
KernelPolicy tuned_policy(const std::filesystem::path& file, const Device& device,
                          const KernelOverrides& overrides);

// Stores the policy's crossovers for the device at the policy's tier, and keeps the other entries.
// A file that cannot be understood is set aside, and its new name is returned.
std::optional<std::filesystem::path> store_tuning(const std::filesystem::path& file,
                                                  const Device& device, const KernelPolicy& policy);

}  // namespace moerun
