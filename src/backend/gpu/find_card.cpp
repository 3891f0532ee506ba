#include "backend/gpu/gpu.h"
#include "backend/gpu/kernels/common/probe.h"
#include "backend/gpu/pass.h"
#include "backend/gpu/runtime.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

Tier best_tier(int architecture) {
  if (kBuiltKernels != KernelSet::tensor || architecture < 80) {
    return Tier::portable;
  }
  return architecture >= 90 ? Tier::sm90 : Tier::sm80;
}

[[noreturn]] void refuse_card(const cudaDeviceProp& properties, cudaError_t status) {
#ifdef __HIP_PLATFORM_AMD__
  fail("this moerun has no kernels for {} ({}): build it with -DMOERUN_HIP_ARCHITECTURES={}",
       properties.name, cudaGetErrorString(status), properties.gcnArchName);
#else
  fail(
      "this moerun's kernels do not load on {} ({}): {}build it with "
      "-DCMAKE_CUDA_ARCHITECTURES={}{}",
      properties.name, cudaGetErrorString(status),
      status == cudaErrorUnsupportedPtxVersion ? "update the NVIDIA driver, or " : "",
      properties.major, properties.minor);
#endif
}

}  // namespace

DeviceKind built_kind(std::optional<DeviceKind> wanted) {
  if (wanted.value_or(kDeviceKind) != kDeviceKind) {
    fail("this moerun has no {} backend: it was built for {}", device_kind_name(*wanted),
         device_kind_name(kDeviceKind));
  }
  return kDeviceKind;
}

int count_cards() {
  // With no driver at all, CUDA's own message speaks of one that is too old.
  if (int version = 0; cudaDriverGetVersion(&version) == cudaSuccess && version == 0) {
    fail("no {} GPU was found: this machine has no driver for one", kRuntimeName);
  }
  int count = 0;
  if (const cudaError_t status = cudaGetDeviceCount(&count); status != cudaSuccess) {
    fail("no {} GPU can be used: {}", kRuntimeName, cudaGetErrorString(status));
  }
  return count;
}

Card find_card(int ordinal) {
  if (const int count = count_cards(); ordinal >= count) {
    fail("there is no GPU {}:{}; this machine has {}", device_kind_name(kDeviceKind), ordinal,
         count);
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the GPU's properties");
  select_device(ordinal);
  const Probe probe = probe_kernels();
  if (probe.status != cudaSuccess) {
    refuse_card(properties, probe.status);
  }
  Card card;
  card.ordinal = ordinal;
  card.name = properties.name;
  card.best_tier = best_tier(probe.architecture);
  card.l2_bytes = properties.l2CacheSize;
  card.multiprocessors = properties.multiProcessorCount;
  check(
      cudaDeviceGetAttribute(&card.shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal),
      "reading the GPU's properties");
  card.has_wgmma = probe.is_hopper_code;
  card.has_bulk_copies = runs_bulk_copies(properties.major, probe.architecture);
  card.shares_host_memory = properties.integrated != 0;
  card.free_bytes = free_device_bytes();
  return card;
}

}  // namespace moerun::gpu
