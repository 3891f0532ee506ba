#include <cstdlib>
#include <map>
#include <mutex>
#include <utility>

#include "emulator.h"

namespace {

constexpr std::size_t kDeviceBytes = std::size_t{6} << 30;

std::map<void*, std::size_t> allocations;
thread_local cudaGraph_t recording = nullptr;

cudaError_t queue(std::function<void()> work) {
  static std::mutex device;
  if (recording != nullptr) {
    recording->push_back(std::move(work));
  } else {
    const std::lock_guard lock(device);
    work();
  }
  return cudaSuccess;
}

// Every kernel takes one struct, which the calling convention passes on the stack, where a longer
// one serves as well. One of two words, with a pointer or an integer in each, goes in registers.
struct alignas(16) Arguments {
  std::uint64_t words[128];
};

using Kernel = void (*)(std::uint64_t, std::uint64_t, Arguments);

cudaError_t launch(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                   std::size_t shared_bytes, int cluster_blocks) {
  Arguments copy;
  std::memcpy(&copy, *arguments, sizeof copy);
  const auto function = reinterpret_cast<Kernel>(const_cast<void*>(kernel));
  return queue([=] {
    emulator::run_grid([&] { function(copy.words[0], copy.words[1], copy); }, blocks, threads.x,
                       shared_bytes, cluster_blocks);
  });
}

template <class T, class Value>
cudaError_t answer(T* to, Value value) {
  *to = value;
  return cudaSuccess;
}

}  // namespace

const char* cudaGetErrorString(cudaError_t /*status*/) {
  return "the emulator refused";
}
cudaError_t cudaDriverGetVersion(int* version) {
  return answer(version, 13000);
}
cudaError_t cudaGetDeviceCount(int* count) {
  return answer(count, 1);
}

cudaError_t cudaDeviceGetAttribute(int* value, int /*attribute*/, int /*device*/) {
  return answer(value, moerun::gpu::kEmulatedSharedBytes);
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *free = kDeviceBytes;
  for (const auto& [memory, bytes] : allocations) {
    *free -= bytes;
  }
  return answer(total, kDeviceBytes);
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  std::size_t free = 0;
  std::size_t total = 0;
  cudaMemGetInfo(&free, &total);
  if (bytes > free) {
    return cudaErrorMemoryAllocation;
  }
  cudaHostAlloc(memory, bytes, 0);
  allocations[*memory] = bytes;
  return cudaSuccess;
}

cudaError_t cudaFree(void* memory) {
  allocations.erase(memory);
  return cudaFreeHost(memory);
}

cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, int /*flags*/) {
  return answer(memory, std::aligned_alloc(256, (bytes + 256) / 256 * 256));
}

cudaError_t cudaFreeHost(void* memory) {
  std::free(memory);
  return cudaSuccess;
}

cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, int /*flags*/) {
  return answer(on_device, on_host);
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int /*flags*/) {
  return answer(event, nullptr);
}
cudaError_t cudaEventDestroy(cudaEvent_t /*event*/) {
  return cudaSuccess;
}
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int /*flags*/, int /*priority*/) {
  return answer(stream, nullptr);
}
cudaError_t cudaStreamDestroy(cudaStream_t /*stream*/) {
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, int /*kind*/) {
  return queue([=] { std::memcpy(to, from, bytes); });
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind,
                            cudaStream_t /*stream*/) {
  return cudaMemcpy(to, from, bytes, kind);
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_stride, const void* from,
                              std::size_t from_stride, std::size_t bytes, std::size_t rows,
                              int kind, cudaStream_t /*stream*/) {
  for (std::size_t row = 0; row < rows; ++row) {
    cudaMemcpy(static_cast<char*>(to) + row * to_stride,
               static_cast<const char*>(from) + row * from_stride, bytes, kind);
  }
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t /*stream*/) {
  return queue([=] { std::memset(memory, value, bytes); });
}

cudaError_t cudaLaunchHostFunc(cudaStream_t /*stream*/, void (*function)(void*), void* argument) {
  return queue([=] { function(argument); });
}

cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t shared_bytes, cudaStream_t /*stream*/) {
  return launch(kernel, blocks, threads, arguments, shared_bytes, 1);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments) {
  return launch(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes,
                config->numAttrs > 1 ? config->attrs[1].val.clusterDim.z : 1);
}

cudaError_t cudaStreamBeginCapture(cudaStream_t /*stream*/, int /*mode*/) {
  return answer(&recording, new std::vector<std::function<void()>>);
}

cudaError_t cudaStreamEndCapture(cudaStream_t /*stream*/, cudaGraph_t* graph) {
  return answer(graph, std::exchange(recording, nullptr));
}

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* prepared, cudaGraph_t graph,
                                          int /*flags*/) {
  return answer(prepared, new std::vector(*graph));
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t /*stream*/) {
  for (const auto& work : *graph) {
    queue(work);
  }
  return cudaSuccess;
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
