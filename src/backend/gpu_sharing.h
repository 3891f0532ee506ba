// Asks NVIDIA's management library who else is using a GPU.
#pragma once

#include "backend/device.h"

namespace moerun {

// Both come with the driver, and are opened at run time.
struct DriverLibraries {
  const char* cuda = "libcuda.so.1";
  const char* nvml = "libnvidia-ml.so.1";
};

// Whether a process besides this one, which has found the device, is computing on it. False on a
// CPU, and where the libraries are missing or cannot tell.
bool is_shared(const Device& device, const DriverLibraries& libraries = {});

}  // namespace moerun
