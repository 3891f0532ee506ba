#include "backend/backend.h"
#include "backend/gpu/kernels/common/fours.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/stream/residual.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {
namespace {

// A thread's part of its block's token.
using Row = float4[kStreamFours];

// Calls `use` with the index of each of the thread's fours, and its column.
template <class Use>
__device__ void for_each_four(const ResidualStream& stream, const Use& use) {
#pragma unroll
  for (int i = 0; i < kStreamFours; ++i) {
    const int column = 4 * (i * blockDim.x + threadIdx.x);
    if (column < stream.stride) {
      use(i, column);
    }
  }
}

template <class T>
__device__ T* own_row(T* rows, const ResidualStream& stream) {
  return rows + static_cast<std::int64_t>(blockIdx.x) * stream.stride;
}

// A norm over the block's token. Its weights are loaded as it is made.
class RowNorm {
 public:
  __device__ RowNorm(const ResidualStream& stream, const DeviceNorm& norm)
      : stream_(stream), norm_(norm) {
    for_each_four(stream, [&](int i, int column) {
      gains_[i] = load_four(norm.gain + column);
      biases_[i] = norm.bias == nullptr ? float4{} : load_four(norm.bias + column);
    });
  }

  __device__ void apply(Row& row) const {
    float sum = 0;
    float squares = 0;
    for_each_four(stream_, [&](int i, int /*column*/) {
      sum += sum_four(row[i]);
      squares += sum_four(row[i] * row[i]);
    });
    const float2 totals = sum_block(float2{sum, squares});
    const float mean = norm_.bias == nullptr ? 0 : __fdividef(totals.x, stream_.width);
    const float variance = __fdividef(totals.y, stream_.width) - mean * mean;
    const float factor = rsqrtf(fabsf(variance) + norm_.epsilon);
    for_each_four(stream_, [&](int i, int /*column*/) {
      const float4 centred = row[i] + float4{-mean, -mean, -mean, -mean};
      row[i] = centred * factor * gains_[i] + biases_[i];
    });
  }

  // Writes the stream's `normed`.
  __device__ void finish(Row& row) const {
    apply(row);
    for_each_four(stream_, [&](int i, int column) {
      store_rounded(own_row(stream_.normed, stream_) + column, row[i]);
    });
  }

 private:
  const ResidualStream& stream_;
  const DeviceNorm& norm_;
  Row gains_;
  Row biases_;
};

__device__ float4 widened(float4 part) {
  return part;
}

__device__ float4 widened(uint2 part) {
  return widen_four(part.x, part.y);
}

template <class Four>
__device__ float4 add_stored(float4 x, const AddAndNormalize& job, int column, float scale) {
  constexpr int kBatch = 9;  // Parts that a thread has in flight.
  const int count = job.parts.count;
  const int stride = job.stream.stride / 4;
  const Four* parts = reinterpret_cast<const Four*>(job.parts.values) +
                      static_cast<std::int64_t>(blockIdx.x) * count * stride + column / 4;
  const float* weights = job.parts.weights;
#pragma unroll 1
  for (int first = 0; first < count; first += kBatch) {
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const bool is_inside = first + i < count;
      const Four part = is_inside ? parts[(first + i) * stride] : Four{};
      const float weight =
          is_inside && weights != nullptr ? weights[blockIdx.x * count + first + i] : 1;
      x = x + widened(part) * (weight * scale);
    }
  }
  return x;
}

// x + scale * the weighted sum of four columns of the token's parts.
__device__ float4 add_parts(float4 x, const AddAndNormalize& job, int column, float scale) {
  return job.parts.is_rounded ? add_stored<uint2>(x, job, column, scale)
                              : add_stored<float4>(x, job, column, scale);
}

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
  start_next_kernel();
  wait_for_inputs();

  // The branch's result.
  Row x;
  Row y;
  for_each_four(stream, [&](int i, int column) {
    x[i] = load_four(values + column);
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
  next_norm.finish(x);
}

}  // namespace

void launch_kernel(Queue& queue, const StartStage& job, const LaunchShape& shape) {
  queue.launch(start_stage_kernel, shape, job);
}

void launch_kernel(Queue& queue, const Embedding& job, const LaunchShape& shape) {
  with_decoder(job.table.format, [&]<class Decoder>(Decoder) {
    queue.launch(embedding_kernel<Decoder>, shape, job);
  });
}

void launch_kernel(Queue& queue, const AddAndNormalize& job, const LaunchShape& shape) {
  queue.launch(add_and_normalize_kernel, shape, job);
}

void launch_kernel(Queue& queue, const CloseBranch& job, const LaunchShape& shape) {
  queue.launch(close_branch_kernel, shape, job);
}

}  // namespace moerun::gpu
