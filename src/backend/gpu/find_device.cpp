#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/repack.h"
#include "backend/gpu/runtime.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

Tier best_tier(int architecture) {
  if (MOERUN_TENSOR_TIERS == 0 || architecture < 80) {
    return Tier::portable;
  }
  return architecture >= 90 ? Tier::sm90 : Tier::sm80;
}

[[noreturn]] void refuse_architecture(const cudaDeviceProp& properties) {
#ifdef __HIP_PLATFORM_AMD__
  fail("this moerun has no kernels for {}: build it with -DMOERUN_HIP_ARCHITECTURES={}",
       properties.name, properties.gcnArchName);
#else
  fail("this moerun has no kernels for {}: build it with -DCMAKE_CUDA_ARCHITECTURES={}{}",
       properties.name, properties.major, properties.minor);
#endif
}

}  // namespace

Device find_device(std::optional<DeviceKind> kind, int ordinal) {
  const std::string_view built_for = device_kind_name(kDeviceKind);
  if (kind.value_or(kDeviceKind) != kDeviceKind) {
    fail("this moerun has no {} backend: it was built for {}", device_kind_name(*kind), built_for);
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("no {} GPU can be used: {}", kRuntimeName, cudaGetErrorString(status));
  }
  if (ordinal >= count) {
    fail("there is no GPU {}:{}; this machine has {}", built_for, ordinal, count);
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  select_device(ordinal);
  const std::optional<int> architecture = compiled_architecture();
  if (!architecture) {
    refuse_architecture(properties);
  }
  Device device;
  device.kind = kDeviceKind;
  device.ordinal = ordinal;
  device.name = properties.name;
  device.best_tier = best_tier(*architecture);
  device.free_bytes = free_device_bytes();
  return device;
}

}  // namespace moerun::gpu
