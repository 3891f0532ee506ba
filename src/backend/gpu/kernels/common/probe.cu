#include "backend/gpu/kernels/common/intrinsics.cuh"
#include "backend/gpu/kernels/common/probe.h"

namespace moerun::gpu {
namespace {

// It never runs. Its attributes tell the targets apart.
constexpr int kHopperProbeThreads = 128;
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
__global__ __launch_bounds__(kHopperProbeThreads) void probe_kernel() {}
#else
__global__ __launch_bounds__(2 * kHopperProbeThreads) void probe_kernel() {}
#endif

}  // namespace

Probe probe_kernels() {
  cudaFuncAttributes attributes{};
  const cudaError_t status =
      cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(probe_kernel));
  static_cast<void>(cudaGetLastError());
  return {status, attributes.ptxVersion, attributes.maxThreadsPerBlock == kHopperProbeThreads};
}

}  // namespace moerun::gpu
