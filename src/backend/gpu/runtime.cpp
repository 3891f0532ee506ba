#include "backend/gpu/runtime.h"

#include <array>
#include <exception>

#include "backend/gpu/features.h"
#include "base/fail.h"
#include "base/numeric.h"
#include "base/size_text.h"

namespace moerun::gpu {
namespace {

dim3 grid_of(const LaunchShape& shape) {
  return dim3(shape.blocks.x, shape.blocks.y, shape.blocks.z);
}

Stream make_stream(bool is_urgent = false) {
  int least = 0;
  int most = 0;
  check(cudaDeviceGetStreamPriorityRange(&least, &most), "making a stream");
  cudaStream_t stream = nullptr;
  check(cudaStreamCreateWithPriority(&stream, cudaStreamNonBlocking, is_urgent ? most : least),
        "making a stream");
  return Stream(stream);
}

}  // namespace

void check(cudaError_t status, const char* action) {
  if (status != cudaSuccess) {
    fail("{} failed while {}: {}", kRuntimeName, action, cudaGetErrorString(status));
  }
}

void select_device(int ordinal) {
  check(cudaSetDevice(ordinal), "opening the GPU");
}

DeviceMemory allocate_on_device(std::int64_t bytes) {
  void* memory = nullptr;
  const cudaError_t status = cudaMalloc(&memory, bytes);
  if (status == cudaErrorMemoryAllocation) {
    static_cast<void>(cudaGetLastError());
    throw OutOfMemory(fmt::format(
        "the GPU has no room for {}: try a smaller --gpu-memory or --context", size_text(bytes)));
  }
  check(status, "allocating GPU memory");
  return DeviceMemory(static_cast<std::uint8_t*>(memory));
}

PinnedMemory allocate_pinned(std::int64_t bytes) {
  void* memory = nullptr;
  check(cudaHostAlloc(&memory, bytes, cudaHostAllocMapped | cudaHostAllocPortable),
        "allocating pinned memory");
  return PinnedMemory(static_cast<std::uint8_t*>(memory));
}

Event make_event() {
  cudaEvent_t event = nullptr;
  check(cudaEventCreateWithFlags(&event, cudaEventDisableTiming), "making an event");
  return Event(event);
}

std::int64_t free_device_bytes() {
  std::size_t free = 0;
  std::size_t total = 0;
  check(cudaMemGetInfo(&free, &total), "reading the GPU's free memory");
  return static_cast<std::int64_t>(free);
}

Queue::Queue(const Card& card, bool is_urgent) : card_(card) {
  select();
  stream_ = make_stream(is_urgent);
  copy_stream_ = make_stream();
  copied_ = make_event();
}

void Queue::copy(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream()), "copying memory");
}

void Queue::copy_ahead(void* to, const void* from, std::size_t bytes) {
  check(cudaMemcpyAsync(to, from, bytes, cudaMemcpyHostToDevice, copy_stream_.get()),
        "copying memory");
  check(cudaEventRecord(copied_.get(), copy_stream_.get()), "copying memory");
  check(cudaStreamWaitEvent(stream(), copied_.get(), 0), "copying memory");
}

void Queue::zero(void* memory, std::int64_t bytes) {
  check(cudaMemsetAsync(memory, 0, bytes, stream()), "clearing memory");
}

void Queue::wait() {
  check(cudaStreamSynchronize(stream()), "running kernels");
}

Graph Queue::record(const std::function<void()>& launches) {
  check(cudaStreamBeginCapture(stream(), cudaStreamCaptureModeRelaxed), "recording a graph");
  // A stream that is left recording refuses to be waited for, even for the steps already in it.
  std::exception_ptr failure;
  try {
    launches();
  } catch (...) {
    failure = std::current_exception();
  }
  cudaGraph_t recorded = nullptr;
  const cudaError_t status = cudaStreamEndCapture(stream(), &recorded);
  const Owned<cudaGraph_t, cudaGraphDestroy> owner(recorded);
  if (failure) {
    std::rethrow_exception(failure);
  }
  check(status, "recording a graph");
  cudaGraphExec_t graph = nullptr;
  check(cudaGraphInstantiateWithFlags(&graph, recorded, 0), "preparing a graph");
  return Graph(graph);
}

void enqueue_untyped(Queue& queue, const void* kernel, const LaunchShape& shape, void* arguments) {
  queue.launch(kernel, shape, arguments);
}

void Queue::launch(const void* kernel, const LaunchShape& shape, void* arguments) {
#ifndef __HIP_PLATFORM_AMD__
  if (tier_ != Tier::portable) {
    return launch_in_tensor_tier(kernel, shape, arguments);
  }
#endif
  check(cudaLaunchKernel(kernel, grid_of(shape), dim3(shape.threads), &arguments,
                         shape.shared_bytes, stream()),
        "launching a kernel");
}

#ifndef __HIP_PLATFORM_AMD__
void Queue::launch_in_tensor_tier(const void* kernel, const LaunchShape& shape, void* arguments) {
  const auto [entry, is_new] = static_shared_bytes_.try_emplace(kernel);
  int& static_bytes = entry->second;
  if (is_new) {
    cudaFuncAttributes compiled{};
    check(cudaFuncGetAttributes(&compiled, kernel), "loading a kernel");
    static_bytes = static_cast<int>(compiled.sharedSizeBytes);
    const int dynamic_bytes = card_.shared_bytes - static_bytes;
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, dynamic_bytes),
          "configuring a kernel");
    // Two kernels share an SM only if they split its L1 and shared memory alike.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributePreferredSharedMemoryCarveout,
                               cudaSharedmemCarveoutMaxShared),
          "configuring a kernel");
  }
  const Features features(card_, tier_);
  const int most_bytes = features.shared_bytes;
  if (static_bytes + shape.shared_bytes > most_bytes) {
    fail("a kernel needs {} bytes of shared memory and has {}: try MOERUN_KERNEL_TIER=portable",
         static_bytes + shape.shared_bytes, most_bytes);
  }
  std::array<cudaLaunchAttribute, 2> attributes{};
  attributes[0].id = cudaLaunchAttributeProgrammaticStreamSerialization;
  attributes[0].val.programmaticStreamSerializationAllowed = 1;
  attributes[1].id = cudaLaunchAttributeClusterDimension;
  attributes[1].val.clusterDim = {1, 1, static_cast<unsigned>(shape.cluster_blocks)};
  cudaLaunchConfig_t config{};
  config.gridDim = grid_of(shape);
  config.blockDim = dim3(shape.threads);
  config.dynamicSmemBytes = shape.shared_bytes;
  const std::int64_t blocks = std::int64_t{shape.blocks.x} * shape.blocks.y * shape.blocks.z;
  if (shape.is_spread && features.has_wgmma) {
    // So much shared memory that an SM has no room for more than its share of the blocks.
    const auto share = static_cast<int>(ceil_div<std::int64_t>(blocks, card_.multiprocessors));
    config.dynamicSmemBytes = std::max(shape.shared_bytes, most_bytes / (share + 1) - static_bytes);
  }
  config.stream = stream();
  config.attrs = attributes.data();
  if (tier_ == Tier::sm90) {
    config.numAttrs = shape.cluster_blocks > 1 ? 2 : 1;
  }
  check(cudaLaunchKernelExC(&config, kernel, &arguments), "launching a kernel");
}
#endif

}  // namespace moerun::gpu
