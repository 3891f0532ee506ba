// What the commands that time kernels share.
#pragma once

#include <string_view>

#include "backend/device.h"

namespace moerun::cli {

void warn_of_sharing(const Device& device);

// The overrides with one more, given as VAR=VALUE.
KernelOverrides with_assignment(KernelOverrides overrides, std::string_view assignment);

}  // namespace moerun::cli
