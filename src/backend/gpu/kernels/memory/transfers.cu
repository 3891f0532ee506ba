#include "backend/gpu/kernels/memory/copy.cuh"
#include "backend/gpu/kernels/memory/transfers.h"
#include "backend/gpu/kernels/routing/routing.cuh"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {
namespace {

// How many of the step's tokens chose this thread's expert.
__device__ int count_uses(const AssignBerths& job) {
  __shared__ int uses[kMaxExperts];
  if (job.step.occasion == Occasion::ahead) {
    return 0;
  }
  if (job.is_counted) {
    return threadIdx.x < job.cache.experts ? job.routing.counts[threadIdx.x] : 0;
  }
  uses[threadIdx.x] = 0;
  __syncthreads();
  for (int token = warp_index(); token < job.step.tokens; token += blockDim.x / kWarpLanes) {
    const int choice = choose_rows(job.routing, token);
    if (lane_index() < job.routing.top_k) {
      atomicAdd(&uses[choice], 1);
    }
  }
  __syncthreads();
  return uses[threadIdx.x];
}

__global__ __launch_bounds__(kMaxExperts) void assign_berths_kernel(
    const __grid_constant__ AssignBerths job) {
  __shared__ CachePolicy policy;
  const ExpertCache& cache = job.cache;
  const int index = threadIdx.x;
  const bool exists = index < cache.experts;
  CacheStep step = job.step;
  step.pages = *job.pages;
  // Only the step's first use of the tables finds them as an earlier step left them.
  if (step.occasion == Occasion::settle) {
    wait_for_inputs();
  }
  const Berth berth = exists ? cache.berths[index] : Berth{};
  const float heat = exists ? cache.heats[index] : 0;
  wait_then_start_next();

  // Who is wanted, and who is here.
  const int uses = count_uses(job);
  if (exists) {
    policy.weigh_expert(cache, step, index, uses, heat);
    cache.sources[index] = nullptr;
  }
  const int needed = __syncthreads_count(exists && policy.is_used(index));
  if (exists) {
    policy.weigh_berth(cache, step, index, berth);
  }
  __syncthreads();
  const bool is_missing = exists && policy.is_missing(index);
  const int misses = __syncthreads_count(is_missing);

  // Where the misses go.
  if (misses > 0) {
    if (exists) {
      policy.rank_berth(cache, index);
    }
    __syncthreads();
    if (is_missing) {
      policy.place_miss(cache, step, index, misses);
    }
  }
  if (index != 0) {
    return;
  }
  *cache.move_count = misses;
  if (step.occasion != Occasion::settle) {
    atomicAdd(&job.traffic->needed, needed);
    atomicAdd(&job.traffic->missed, misses);
    if (cache.wanted != nullptr) {
      *cache.wanted = misses;
    }
  }
}

// The warps take pieces in turn, through all the moves.
__global__ __launch_bounds__(MoveExperts::kThreads) void move_experts_kernel(
    const __grid_constant__ MoveExperts job) {
  constexpr int kPieceBytes = kCopiedVectors * kWarpLanes * 16;
  constexpr int kWarps = MoveExperts::kThreads / kWarpLanes;
  wait_then_start_next();
  const int pieces = ceil_div(job.cache.expert_bytes, kPieceBytes);
  const int end = *job.cache.move_count * pieces;
#pragma unroll 1
  for (int piece = blockIdx.x * kWarps + warp_index(); piece < end; piece += gridDim.x * kWarps) {
    const ExpertMove move = job.cache.moves[piece / pieces];
    const int first = piece % pieces * kPieceBytes;
    if (move.to != nullptr) {
      copy_together(move.to + first, move.from + first,
                    min(kPieceBytes, job.cache.expert_bytes - first), lane_index(), kWarpLanes);
    }
  }
}

// It starts the next kernel only by ending, since a step reads its caches before any wait.
__global__ __launch_bounds__(CopyParts::kThreads) void copy_parts_kernel(
    const __grid_constant__ CopyParts job) {
  const CacheParts parts = job.parts[blockIdx.y];
  const auto address_of = [&](const CopyParts::End& end) {
    return end.together != nullptr ? end.together + parts.offset
                                   : parts.start + end.number * parts.part_bytes;
  };
  wait_for_inputs();
  copy_together(address_of(job.to), address_of(job.from), static_cast<int>(parts.part_bytes),
                blockIdx.x * blockDim.x + threadIdx.x, gridDim.x * blockDim.x);
}

}  // namespace

void launch_kernel(Queue& queue, const AssignBerths& job, const LaunchShape& shape) {
  enqueue(queue, assign_berths_kernel, shape, job);
}

void launch_kernel(Queue& queue, const MoveExperts& job, const LaunchShape& shape) {
  enqueue(queue, move_experts_kernel, shape, job);
}

void launch_kernel(Queue& queue, const CopyParts& job, const LaunchShape& shape) {
  enqueue(queue, copy_parts_kernel, shape, job);
}

void launch_kernel(Queue& queue, const Signal& job, const LaunchShape& /*shape*/) {
  check(cudaEventRecord(static_cast<cudaEvent_t>(job.event), queue.stream()), "joining streams");
}

void launch_kernel(Queue& queue, const AwaitSignal& job, const LaunchShape& /*shape*/) {
  check(cudaStreamWaitEvent(queue.stream(), static_cast<cudaEvent_t>(job.event), 0),
        "joining streams");
}

void launch_kernel(Queue& queue, const HostCall& job, const LaunchShape& /*shape*/) {
  check(cudaLaunchHostFunc(queue.stream(), job.function, job.argument),
        "queueing work for the host");
}

}  // namespace moerun::gpu
