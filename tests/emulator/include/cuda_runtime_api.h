// As much of CUDA's runtime as the backend calls. Every stream runs its work at once.
#pragma once

#include <cstddef>
#include <functional>
#include <vector>

struct dim3 {
  dim3(unsigned first = 1, unsigned second = 1, unsigned third = 1)
      : x(first), y(second), z(third) {}
  unsigned x;
  unsigned y;
  unsigned z;
};

enum cudaError_t {
  cudaSuccess,
  cudaErrorMemoryAllocation,
  cudaErrorUnsupportedPtxVersion,
  cudaErrorInvalidValue
};

enum {
  cudaMemcpyDefault,
  cudaMemcpyDeviceToHost,
  cudaMemcpyHostToDevice,
  cudaHostAllocMapped,
  cudaHostAllocPortable,
  cudaHostRegisterMapped,
  cudaEventDisableTiming,
  cudaStreamNonBlocking,
  cudaStreamCaptureModeRelaxed,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributePreferredSharedMemoryCarveout,
  cudaSharedmemCarveoutMaxShared,
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeClusterDimension,
};

using cudaGraph_t = std::vector<std::function<void()>>*;
using cudaGraphExec_t = cudaGraph_t;
using cudaStream_t = int*;
using cudaEvent_t = int*;

struct cudaDeviceProp {
  const char* name = "Emulated GPU";
  int major = 9;
  int minor = 0;
  int multiProcessorCount = 132;
  int l2CacheSize = 50 << 20;
  int integrated = 0;
};

struct cudaFuncAttributes {
  int ptxVersion = 90;
  int maxThreadsPerBlock = 128;
  std::size_t sharedSizeBytes = 0;
};

struct cudaLaunchAttribute {
  int id;
  struct {
    int programmaticStreamSerializationAllowed;
    dim3 clusterDim;
  } val;
};

struct cudaLaunchConfig_t {
  dim3 gridDim;
  dim3 blockDim;
  std::size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

template <class... Arguments>
cudaError_t emulator_ignores(Arguments... /*arguments*/) {
  return cudaSuccess;
}

#define cudaEventRecord emulator_ignores
#define cudaEventSynchronize emulator_ignores
#define cudaFuncGetAttributes emulator_ignores
#define cudaFuncSetAttribute emulator_ignores
#define cudaGetDeviceProperties emulator_ignores
#define cudaGetLastError emulator_ignores
#define cudaSetDevice emulator_ignores
#define cudaStreamSynchronize emulator_ignores
#define cudaStreamWaitEvent emulator_ignores
#define cudaHostRegister emulator_ignores
#define cudaHostUnregister emulator_ignores
#define cudaDeviceGetStreamPriorityRange emulator_ignores

const char* cudaGetErrorString(cudaError_t status);
cudaError_t cudaDriverGetVersion(int* version);
cudaError_t cudaGetDeviceCount(int* count);
cudaError_t cudaDeviceGetAttribute(int* value, int attribute, int device);
cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total);
cudaError_t cudaMalloc(void** memory, std::size_t bytes);
cudaError_t cudaFree(void* memory);
cudaError_t cudaHostAlloc(void** memory, std::size_t bytes, int flags);
cudaError_t cudaFreeHost(void* memory);
cudaError_t cudaHostGetDevicePointer(void** on_device, void* on_host, int flags);
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, int flags);
cudaError_t cudaEventDestroy(cudaEvent_t event);
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, int flags, int priority);
cudaError_t cudaStreamDestroy(cudaStream_t stream);
cudaError_t cudaMemcpy(void* to, const void* from, std::size_t bytes, int kind);
cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, int kind, cudaStream_t);
cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_stride, const void* from,
                              std::size_t from_stride, std::size_t bytes, std::size_t rows,
                              int kind, cudaStream_t);
cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t);
cudaError_t cudaLaunchHostFunc(cudaStream_t, void (*function)(void*), void* argument);
cudaError_t cudaLaunchKernel(const void* kernel, dim3 blocks, dim3 threads, void** arguments,
                             std::size_t shared_bytes, cudaStream_t);
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments);
cudaError_t cudaStreamBeginCapture(cudaStream_t, int mode);
cudaError_t cudaStreamEndCapture(cudaStream_t, cudaGraph_t* graph);
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* prepared, cudaGraph_t graph, int flags);
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t);
cudaError_t cudaGraphDestroy(cudaGraph_t graph);
#define cudaGraphExecDestroy cudaGraphDestroy
