#include "backend/backend.h"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/stream/row.cuh"

namespace moerun::gpu {
namespace {

__device__ void start_stage(const StartStage& job, int position) {
  for (int pair = threadIdx.x; pair < job.pairs; pair += blockDim.x) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(position) * job.frequencies[pair], &sine, &cosine);
    const float amplitude = job.amplitudes[pair];
    job.turns[blockIdx.x * job.pairs + pair] = {cosine * amplitude, sine * amplitude};
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < job.counter_count;
       i += gridDim.x * blockDim.x) {
    job.counters[i] = 0;
  }
  if (job.branch_results != nullptr) {
    for_each_four(job.stream, [&](int /*i*/, int column) {
      store_four(own_row(job.branch_results, job.stream) + column, {});
    });
  }
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void start_stage_kernel(const __grid_constant__ StartStage job) {
  wait_then_start_next();
  start_stage(job, job.rows[blockIdx.x].position);
}

// The table may be the output head, so it is read in whole tiles.
template <class Decoder>
__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void embedding_kernel(const __grid_constant__ Embedding job) {
  wait_then_start_next();
  const StepRow step_row = job.rows[blockIdx.x];
  const TokenId token =
      step_row.token == kLastSampled ? job.last_sampled[step_row.slot] : step_row.token;
  const PackedMatrix& table = job.table;
  const std::uint8_t* strip = table.strip_at(0, token / kStripRows);
  float* values = own_row(job.stream.values, job.stream);
  const float scale =
      job.scale * Decoder::kFactor * (table.row_scales == nullptr ? 1 : table.row_scales[token]);
  if (lane_index() / 4 == token % kStripRows / 2) {
#pragma unroll 1
    for (int tile = threadIdx.x / kWarpLanes; tile < table.strip_tiles;
         tile += blockDim.x / kWarpLanes) {
      const auto share = Decoder::load_from(strip, tile, table.format);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        const float4 four = (token % 2 == 0 ? Decoder::widen(share, table.format, step, 0)
                                            : Decoder::widen(share, table.format, step, 1)) *
                            scale;
        float* first = values + tile * kTileColumns + operand_column(step, 0, 0);
        *reinterpret_cast<float2*>(first) = {four.x, four.y};
        *reinterpret_cast<float2*>(first + 8) = {four.z, four.w};
      }
    }
  }
  start_stage(job, step_row.position);
  const RowNorm norm(job.stream, job.norm);
  __syncthreads();
  Row row;
  for_each_four(job.stream, [&](int i, int column) { row[i] = load_four(values + column); });
  norm.finish(row);
}

__global__ __launch_bounds__(kMaxStreamThreads, 1) void add_and_normalize_kernel(
    const __grid_constant__ AddAndNormalize job) {
  const RowNorm norm(job.stream, job.norm);
  float* values = own_row(job.stream.values, job.stream);
  start_next_kernel();
  wait_for_inputs();
  Row row;
  for_each_four(job.stream, [&](int i, int column) {
    row[i] = add_parts(load_four(values + column), job, column, job.scale);
    if (job.parts.count > 0) {
      store_four(values + column, row[i]);
    }
  });
  norm.finish(row);
}

// Both of a thread's fours are in flight together, and the norm's weights come last, so that an SM
// holds the rows of several tokens. The sums are those of add_parts.
template <class Four, int kBatch>
__device__ void add_to_row(const AddAndNormalize& job, Row& row) {
  const int count = job.parts.count;
  const int stride = job.stream.stride / 4;
  const Four* parts = reinterpret_cast<const Four*>(job.parts.values) +
                      static_cast<std::int64_t>(blockIdx.x) * count * stride;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
    Four loaded[kBatch][kStreamFours];
    for_each_four(job.stream, [&](int i, int column) {
#pragma unroll
      for (int part = 0; part < kBatch; ++part) {
        loaded[part][i] =
            first + part < count ? parts[(first + part) * stride + column / 4] : Four{};
      }
    });
#pragma unroll
    for (int part = 0; part < kBatch; ++part) {
      const bool is_weighted = first + part < count && job.parts.weights != nullptr;
      const float weight = is_weighted ? job.parts.weights[blockIdx.x * count + first + part] : 1;
      for_each_four(job.stream, [&](int i, int /*column*/) {
        row[i] = row[i] + widened(loaded[part][i]) * (weight * job.scale);
      });
    }
  }
}

__global__ __launch_bounds__(AddAndNormalize::kThreadsOfMany, 3) void add_and_normalize_many_kernel(
    const __grid_constant__ AddAndNormalize job) {
  float* values = own_row(job.stream.values, job.stream);
  start_next_kernel();
  wait_for_inputs();
  Row row;
  for_each_four(job.stream, [&](int i, int column) { row[i] = load_four(values + column); });
  job.parts.is_rounded ? add_to_row<uint2, 4>(job, row) : add_to_row<float4, 2>(job, row);
  if (job.parts.count > 0) {
    for_each_four(job.stream, [&](int i, int column) { store_four(values + column, row[i]); });
  }
  RowNorm(job.stream, job.norm).finish(row);
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void sum_parts_kernel(const __grid_constant__ SumParts job) {
  wait_then_start_next();
  for_each_four(job.stream, [&](int /*i*/, int column) {
    const float4 sum = add_parts({}, job, column, job.scale);
    store_four(own_row(job.stream.values, job.stream) + column, sum);
    store_rounded(own_row(job.stream.normed, job.stream) + column, sum);
  });
}

__device__ void normalize_if_present(const ResidualStream& stream, const DeviceNorm& norm,
                                     Row& row) {
  if (norm.gain != nullptr) {
    RowNorm(stream, norm).apply(row);
    __syncthreads();  // The next norm sums in the same memory.
  }
}

__global__ __launch_bounds__(kMaxStreamThreads,
                             1) void close_branch_kernel(const __grid_constant__ CloseBranch job) {
  const ResidualStream& stream = job.stream;
  const RowNorm next_norm(stream, job.norm);
  float* values = own_row(stream.values, stream);
  float* results = own_row(job.results, stream);
  float* sums = own_row(job.sums, stream);
  for (const float* gain : {job.after_branch.gain, job.after_block.gain, job.router_norm.gain}) {
    for_each_four(stream, [&](int /*i*/, int column) {
      if (gain != nullptr) {
        bring_near(gain + column);
      }
    });
  }
  start_next_kernel();
  wait_for_inputs();

  // The branch's result.
  Row x;
  Row y;
  for_each_four(stream, [&](int i, int column) {
    x[i] = load_four(values + column);
    if (!job.is_first) {
      bring_near(sums + column);
    }
    y[i] = add_parts(load_four(results + column), job, column, 1);
    store_four(results + column, {});
  });
  normalize_if_present(stream, job.after_branch, y);

  // The branches' sum, which the last of them adds to the stream.
  for_each_four(stream, [&](int i, int column) {
    y[i] = job.is_first ? y[i] : y[i] + load_four(sums + column);
    if (!job.is_last) {
      store_four(sums + column, y[i]);
    }
  });
  if (job.is_last) {
    normalize_if_present(stream, job.after_block, y);
    for_each_four(stream, [&](int i, int column) {
      x[i] = (x[i] + y[i] * job.scale) * job.stream_scale;
      store_four(values + column, x[i]);
    });
  }
  if (job.router_norm.gain != nullptr) {
    for_each_four(stream, [&](int i, int /*column*/) { y[i] = x[i]; });
    normalize_if_present(stream, job.router_norm, y);
    for_each_four(stream, [&](int i, int column) {
      store_rounded(own_row(job.router_input, stream) + column, y[i]);
    });
  }
  next_norm.finish(x);
}

}  // namespace

void launch_kernel(Queue& queue, const StartStage& job, const LaunchShape& shape) {
  enqueue(queue, start_stage_kernel, shape, job);
}

void launch_kernel(Queue& queue, const Embedding& job, const LaunchShape& shape) {
  with_decoder(job.table.format, [&]<class Decoder>(Decoder) {
    enqueue(queue, embedding_kernel<Decoder>, shape, job);
  });
}

void launch_kernel(Queue& queue, const AddAndNormalize& job, const LaunchShape& shape) {
  const bool are_many = shape.blocks.x > AddAndNormalize::kManyTokens &&
                        shape.threads <= AddAndNormalize::kThreadsOfMany;
  enqueue(queue, are_many ? add_and_normalize_many_kernel : add_and_normalize_kernel, shape, job);
}

void launch_kernel(Queue& queue, const SumParts& job, const LaunchShape& shape) {
  enqueue(queue, sum_parts_kernel, shape, job);
}

void launch_kernel(Queue& queue, const CloseBranch& job, const LaunchShape& shape) {
  enqueue(queue, close_branch_kernel, shape, job);
}

}  // namespace moerun::gpu
