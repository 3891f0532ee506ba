#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/repack.h"
#include "backend/gpu/runtime.h"
#include "base/fail.h"

namespace moerun::gpu {

Device find_device(int ordinal) {
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("no CUDA GPU can be used: {}", cudaGetErrorString(status));
  }
  if (ordinal >= count) {
    fail("there is no GPU cuda:{}; this machine has {}", ordinal, count);
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  if (properties.major < 8) {
    fail("{} has compute capability {}.{}, and moerun needs 8.0 or later", properties.name,
         properties.major, properties.minor);
  }
  select_device(ordinal);
  const int architecture = compiled_architecture();
  if (architecture == 0) {
    fail("this moerun has no kernels for {}: build it with -DCMAKE_CUDA_ARCHITECTURES={}{}",
         properties.name, properties.major, properties.minor);
  }
  Device device;
  device.kind = DeviceKind::cuda;
  device.ordinal = ordinal;
  device.name = properties.name;
  device.best_tier = architecture >= 90 ? Tier::sm90 : Tier::sm80;
  device.free_bytes = free_device_bytes();
  return device;
}

}  // namespace moerun::gpu
