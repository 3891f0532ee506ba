// The dense product of a few tokens, as in a short turn or a run of drafts. It is shaped as the
// vector product is, but the tokens are the tensor cores' columns, so a weight is unpacked once.
#pragma once

#include "backend/gpu/kernels/products/bands.cuh"
#include "backend/gpu/kernels/products/octet_sums.cuh"
#include "backend/gpu/kernels/products/weight_ring.cuh"

namespace moerun::gpu::tensor {

// Warps are [strips, slices].
template <class Decoder>
__global__ __launch_bounds__(OctetProduct::kMaxWarps* kWarpLanes,
                             2) void octet_kernel(const __grid_constant__ OctetProduct job) {
  using Ring = WeightRing<Decoder>;
  constexpr int kRows = OctetProduct::kRows;
  __shared__ RingBarriers barriers[OctetProduct::kMaxWarps];
  __shared__ BatchRows<kRows> rows;
  const PackedMatrix& weights = job.weights;

  // Before the wait: the weights.
  const int warp = warp_index();
  const int slice = warp % job.slices;
  const int strip = blockIdx.x * job.block_strips + warp / job.slices;
  const int first_tile = slice * job.slice_tiles;
  const int tiles =
      strip < weights.strips ? min(job.slice_tiles, weights.strip_tiles - first_tile) : 0;
  const std::uint8_t* source =
      weights.strip_at(0, strip) + Decoder::bytes_of(first_tile, weights.format);
  std::uint8_t* const rings = dynamic_shared() + job.tokens * job.row_bytes;
  Ring ring(weights.format, job.uses_bulk_copies, kRingBundles, rings + warp * job.slice_bytes,
            barriers[warp]);
  const auto copy_weights = [&](int bundle) {
    ring.fill(bundle, source + bundle * Decoder::bytes_of(Ring::kBundle, weights.format),
              tiles - bundle * Ring::kBundle);
  };
#pragma unroll 1
  for (int bundle = 0; bundle < kRingBundles; ++bundle) {
    copy_weights(bundle);
  }
  if (threadIdx.x < kRows) {
    rows.results[threadIdx.x] = threadIdx.x;
    rows.inputs[threadIdx.x] = threadIdx.x;
  }
  const Band band{0, 0, job.tokens};
  const StripEnding<kRows> ending(job, band, rows, min(strip, weights.strips - 1));
  const std::uint32_t input = shared_address(dynamic_shared());
  const std::uint32_t lane_rows[] = {
      computed_now(input + min(lane_index() % kRows, job.tokens - 1) * job.row_bytes +
                   lane_index() / kRows * 16 + first_tile * kInputTileBytes)};
  const bool ends = slice == 0 && tiles > 0;
  __syncthreads();
  if (job.starts_next_early) {
    start_next_kernel();
  }
  await_turn(job);

  // The input, its norm's factors, and the stream that a residual ending adds to.
#pragma unroll 1
  for (int column = 8 * threadIdx.x; column < weights.columns(); column += 8 * blockDim.x) {
#pragma unroll
    for (int row = 0; row < kRows && row < job.tokens; ++row) {
      copy_async_through_l1(input + row * job.row_bytes + 2 * column,
                            job.input + row * weights.columns() + column);
    }
  }
  commit_copies();
  const StreamPart part = ends ? ending.load_stream(0) : StreamPart{};
  rows.find_scales(job, band, warp, Decoder::kFactor);
  wait_for_copies<0>();
  __syncthreads();

  // The warp's slice.
  float sums[2][4] = {};
#pragma unroll 1
  for (int bundle = 0; bundle * Ring::kBundle < tiles; ++bundle) {
    const int done = bundle * Ring::kBundle;
    multiply_bundle<Decoder, 1>(ring.await(bundle), weights.format, tiles - done, lane_rows,
                                done * kInputTileBytes, sums);
    __syncwarp();
    copy_weights(bundle + kRingBundles);
  }

  // Each ring is free now, and takes its warp's sums to the strip's first.
  const auto sums_of = [&](int own_warp) {
    return reinterpret_cast<float4*>(rings + own_warp * job.slice_bytes) + lane_index();
  };
  float4 total = float4{sums[0][0], sums[0][1], sums[0][2], sums[0][3]} +
                 float4{sums[1][0], sums[1][1], sums[1][2], sums[1][3]};
  *sums_of(warp) = total;
  __syncthreads();
  if (ends) {
#pragma unroll 5
    for (int other = 1; other < job.slices; ++other) {
      total = total + *sums_of(warp + other);
    }
    ending.finish(0, {total.x, total.y, total.z, total.w}, part);
    end_turn(job);
  }
}

}  // namespace moerun::gpu::tensor
