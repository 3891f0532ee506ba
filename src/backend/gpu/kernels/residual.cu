#include "backend/backend.h"
#include "backend/gpu/kernels/decoders.cuh"
#include "backend/gpu/kernels/residual.h"

namespace moerun::gpu {
namespace {

constexpr int kThreads = 256;
constexpr int kWarps = kThreads / kWarpLanes;

// By the whole block, once each thread has written its values and summed their squares.
__device__ void normalize(const ResidualStream& stream, const DeviceNorm& norm, float squares) {
  const std::int64_t offset = static_cast<std::int64_t>(blockIdx.x) * stream.stride;
  const float* values = stream.values + offset;
  float variance = sum_block(squares) / stream.width;
  float mean = 0;
  if (norm.bias != nullptr) {
    for (int i = threadIdx.x * 4; i < stream.stride; i += kThreads * 4) {
      const float4 x = *reinterpret_cast<const float4*>(values + i);
      mean += (x.x + x.y) + (x.z + x.w);
    }
    __syncthreads();
    mean = sum_block(mean) / stream.width;
    variance = fmaxf(variance - mean * mean, 0);
  }
  const float factor = rsqrtf(variance + norm.epsilon);
#pragma unroll 4
  for (int i = threadIdx.x * 4; i < stream.stride; i += kThreads * 4) {
    const float4 x = *reinterpret_cast<const float4*>(values + i);
    const float4 gain = __ldg(reinterpret_cast<const float4*>(norm.gain + i));
    const float4 bias = norm.bias == nullptr ? float4{} : __ldg(reinterpret_cast<const float4*>(norm.bias + i));
    const auto normed = [&](float float4::* part) { return (x.*part - mean) * factor * gain.*part + bias.*part; };
    *reinterpret_cast<uint2*>(stream.normed + offset + i) =
        make_uint2(pack_bf16(normed(&float4::x), normed(&float4::y)),
                   pack_bf16(normed(&float4::z), normed(&float4::w)));
  }
}

// A block takes a token. The table may be the output head, so it is read in whole tiles.
template <class Decoder>
__global__ __launch_bounds__(kThreads) void embedding_kernel(Embedding job) {
  wait_then_start_next();
  const StepRow row = job.rows[blockIdx.x];
  const TokenId token = row.token == kLastSampled ? job.last_sampled[row.slot] : row.token;
  const PackedMatrix& table = job.table;
  const int bytes = Decoder::bytes(table.format);
  const std::uint8_t* strip =
      table.tiles + table.strip_index(0, token / kStripRows) * table.strip_tiles * bytes;
  float* values = job.stream.values + static_cast<std::int64_t>(blockIdx.x) * job.stream.stride;
  const float scale = job.scale * Decoder::kFactor;
  float squares = 0;
  if (lane_index() / 4 == token % kStripRows / 2) {
#pragma unroll 4
    for (int tile = threadIdx.x / kWarpLanes; tile < table.strip_tiles; tile += kWarps) {
      const auto share = Decoder::load(strip + tile * bytes, table.format);
#pragma unroll
      for (int step = 0; step < kTileSteps; ++step) {
        std::uint32_t a[4];
        Decoder::unpack(share, step, a);
#pragma unroll
        for (int r = 0; r < 4; r += 2) {
          const std::uint32_t pair = token % 2 == 0 ? a[r] : a[r + 1];
          const float2 two = {low_half(pair) * scale, high_half(pair) * scale};
          const int column = tile * kTileColumns + operand_column(step, r, 0);
          *reinterpret_cast<float2*>(values + column) = two;
          squares += two.x * two.x + two.y * two.y;
        }
      }
    }
  }
  for (int pair = threadIdx.x; pair < job.pairs; pair += kThreads) {
    float sine = 0;
    float cosine = 0;
    sincosf(static_cast<float>(row.position) * job.frequencies[pair], &sine, &cosine);
    job.rotations[blockIdx.x * job.pairs + pair] = {cosine * job.amplitude, sine * job.amplitude};
  }
  for (int i = blockIdx.x * kThreads + threadIdx.x; i < job.expert_counts_size;
       i += gridDim.x * kThreads) {
    job.expert_counts[i] = 0;
  }
  normalize(job.stream, job.norm, squares);
}

// A block takes a token.
__global__ __launch_bounds__(kThreads) void add_and_normalize_kernel(AddAndNormalize job) {
  wait_then_start_next();
  const std::int64_t stride = job.stream.stride;
  const int first_part = blockIdx.x * job.parts_per_token;
  float squares = 0;
  for (int i = threadIdx.x * 4; i < stride; i += kThreads * 4) {
    auto* values = reinterpret_cast<float4*>(job.stream.values + blockIdx.x * stride + i);
    float4 x = *values;
#pragma unroll 4
    for (int part = first_part; part < first_part + job.parts_per_token; ++part) {
      const float weight = job.scale * (job.weights == nullptr ? 1 : job.weights[part]);
      const float4 y = *reinterpret_cast<const float4*>(job.parts + part * stride + i);
      x = {x.x + weight * y.x, x.y + weight * y.y, x.z + weight * y.z, x.w + weight * y.w};
    }
    *values = x;
    squares += x.x * x.x + x.y * x.y + x.z * x.z + x.w * x.w;
  }
  normalize(job.stream, job.norm, squares);
}

}  // namespace

void launch_embedding(Queue& queue, const Embedding& embedding, int tokens) {
  with_decoder(embedding.table.format, [&]<class Decoder>(Decoder) {
    queue.launch(embedding_kernel<Decoder>, {dim3(tokens), kThreads}, embedding);
  });
}

void launch_add_and_normalize(Queue& queue, const AddAndNormalize& job, int tokens) {
  queue.launch(add_and_normalize_kernel, {dim3(tokens), kThreads}, job);
}

}  // namespace moerun::gpu
