#include "backend/backend.h"
#include "backend/gpu/kernels/decoders.cuh"
#include "backend/gpu/kernels/fours.cuh"
#include "backend/gpu/kernels/residual.h"

namespace moerun::gpu {
namespace {

constexpr int kMaxThreads = 1024;
constexpr int kThreadVectors = kMaxStreamWidth / 4 / kMaxThreads;

// A block's token of the stream, in registers. The norm's weights are loaded as it is made.
class StreamRow {
 public:
  __device__ StreamRow(const ResidualStream& stream, const DeviceNorm& norm)
      : stream_(stream), norm_(norm) {
    for_each([&](int i, int column) {
      gains_[i] = load_four(norm.gain + column);
      biases_[i] = norm.bias == nullptr ? float4{} : load_four(norm.bias + column);
    });
  }

  // Replaces each four values by change(their address, their column), and applies the norm.
  template <class Change>
  __device__ void update(const Change& change) const {
    const std::int64_t offset = static_cast<std::int64_t>(blockIdx.x) * stream_.stride;
    float4 values[kThreadVectors];
    float sum = 0;
    float squares = 0;
    for_each([&](int i, int column) {
      values[i] = change(stream_.values + offset + column, column);
      sum += sum_four(values[i]);
      squares += sum_four(values[i] * values[i]);
    });
    const float2 totals = sum_block(float2{sum, squares});
    const float mean = norm_.bias == nullptr ? 0 : __fdividef(totals.x, stream_.width);
    const float variance = __fdividef(totals.y, stream_.width) - mean * mean;
    const float factor = rsqrtf(fabsf(variance) + norm_.epsilon);
    for_each([&](int i, int column) {
      const float4 centred = values[i] + float4{-mean, -mean, -mean, -mean};
      store_rounded(stream_.normed + offset + column, centred * factor * gains_[i] + biases_[i]);
    });
  }

 private:
  template <class Use>
  __device__ void for_each(const Use& use) const {
#pragma unroll
    for (int i = 0; i < kThreadVectors; ++i) {
      const int column = 4 * (i * blockDim.x + threadIdx.x);
      if (column < stream_.stride) {
        use(i, column);
      }
    }
  }

  const ResidualStream& stream_;
  const DeviceNorm& norm_;
  float4 gains_[kThreadVectors];
  float4 biases_[kThreadVectors];
};

// With few tokens, every load of a row is in flight at once. With many, smaller blocks pack better.
LaunchShape shape_for(const ResidualStream& stream, int tokens) {
  const int vectors = stream.stride / 4;
  const int threads =
      tokens <= 128 && vectors <= kMaxThreads ? vectors : ceil_div(vectors, kThreadVectors);
  return {dim3(tokens), round_up(threads, kWarpLanes)};
}

// A block takes a token. The table may be the output head, so it is read in whole tiles.
template <class Decoder>
__global__ __launch_bounds__(kMaxThreads,
                             1) void embedding_kernel(const __grid_constant__ Embedding job) {
  wait_then_start_next();
  const StepRow row = job.rows[blockIdx.x];
  const TokenId token = row.token == kLastSampled ? job.last_sampled[row.slot] : row.token;
  const PackedMatrix& table = job.table;
  const int bytes = Decoder::bytes(table.format);
  const std::uint8_t* strip =
      table.tiles + table.strip_index(0, token / kStripRows) * table.strip_tiles * bytes;
  float* values = job.stream.values + static_cast<std::int64_t>(blockIdx.x) * job.stream.stride;
  const float scale = job.scale * Decoder::kFactor;
  if (lane_index() / 4 == token % kStripRows / 2) {
#pragma unroll 1
    for (int tile = threadIdx.x / kWarpLanes; tile < table.strip_tiles;
         tile += blockDim.x / kWarpLanes) {
      const auto share = Decoder::load(strip + tile * bytes, table.format);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        const float4 four =
            (token % 2 == 0 ? Decoder::widen(share, step, 0) : Decoder::widen(share, step, 1)) *
            scale;
        float* first = values + tile * kTileColumns + operand_column(step, 0, 0);
        *reinterpret_cast<float2*>(first) = {four.x, four.y};
        *reinterpret_cast<float2*>(first + 8) = {four.z, four.w};
      }
    }
  }
  for (int pair = threadIdx.x; pair < job.pairs; pair += blockDim.x) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(row.position) * job.frequencies[pair], &sine, &cosine);
    job.rotations[blockIdx.x * job.pairs + pair] = {cosine * job.amplitude, sine * job.amplitude};
  }
  for (int i = blockIdx.x * blockDim.x + threadIdx.x; i < job.expert_counts_size;
       i += gridDim.x * blockDim.x) {
    job.expert_counts[i] = 0;
  }
  const StreamRow stream_row(job.stream, job.norm);
  __syncthreads();
  stream_row.update([](const float* four, int /*column*/) { return load_four(four); });
}

// A block takes a token.
__global__ __launch_bounds__(kMaxThreads, 1) void add_and_normalize_kernel(
    const __grid_constant__ AddAndNormalize job) {
  constexpr int kBatch = 9;  // Parts that a thread has in flight.
  const StreamRow row(job.stream, job.norm);
  const int count = job.parts_per_token;
  const float* parts =
      job.parts + static_cast<std::int64_t>(blockIdx.x) * count * job.stream.stride;
  start_next_kernel();
  wait_for_inputs();
  row.update([&](float* four, int column) {
    float4 x = load_four(four);
#pragma unroll 1
    for (int first = 0; first < count; first += kBatch) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const bool is_inside = first + i < count;
        const float4 part =
            is_inside ? load_four(parts + (first + i) * job.stream.stride + column) : float4{};
        const float weight =
            is_inside && job.weights != nullptr ? job.weights[blockIdx.x * count + first + i] : 1;
        x = x + part * (weight * job.scale);
      }
    }
    if (count > 0) {
      *reinterpret_cast<float4*>(four) = x;
    }
    return x;
  });
}

}  // namespace

void launch_embedding(Queue& queue, const Embedding& embedding, int tokens) {
  with_decoder(embedding.table.format, [&]<class Decoder>(Decoder) {
    queue.launch(embedding_kernel<Decoder>, shape_for(embedding.stream, tokens), embedding);
  });
}

void launch_add_and_normalize(Queue& queue, const AddAndNormalize& job, int tokens) {
  queue.launch(add_and_normalize_kernel, shape_for(job.stream, tokens), job);
}

}  // namespace moerun::gpu
