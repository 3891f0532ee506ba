// The product of prefill. A block multiplies some strips of one expert by a band of that expert's
// rows, which it gathers as it loads them. Weights stay packed until they are in registers, where
// they become the A operand, so the number of tokens is the dimension that can vary.
#pragma once

#include <algorithm>

#include "backend/gpu/kernels/common/sm90.cuh"
#include "backend/gpu/kernels/common/wgmma.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"
#include "backend/gpu/kernels/products/bands.cuh"

namespace moerun::gpu::tensor {

constexpr int kSharedOfSm = 224 << 10;  // Hopper's, less what the driver keeps.
constexpr int kOtherBytes = 2 << 10;    // Of a block, beside its buffers.

template <class DecoderType, TiledKind kKind>
struct Shape {
  using Decoder = DecoderType;
  static constexpr int kTokens = kTiledShapes[static_cast<int>(kKind)].band_rows;
  static constexpr int kStrips = kTiledShapes[static_cast<int>(kKind)].warp_strips;
  static constexpr int kWarps = kTiledShapes[static_cast<int>(kKind)].warps;
  static constexpr int kBlocksOnSm = kTiledShapes[static_cast<int>(kKind)].blocks_on_sm;
  static constexpr bool kWgmma = kTiledShapes[static_cast<int>(kKind)].uses_wgmma;
  static constexpr int kThreads = kWarps * kWarpLanes;

  // A buffer holds 64 columns of the input and of the weights, each tile after its header.
  static constexpr int kInputBytes = kTokens * kTileColumns * 2;
  static constexpr int kStripBytes = Decoder::kHeaderBytes + Decoder::kMaxTileBytes;
  static constexpr int kWarpWeightBytes = kStrips * kStripBytes;
  static constexpr int kBufferBytes = kInputBytes + kWarps * kWarpWeightBytes;
  static constexpr int kBudget =
      std::min(kSharedOfSm / kBlocksOnSm, kWgmma ? kSharedOfSm : kCommonSharedBytes) - kOtherBytes;
  // wgmma still reads one buffer while the next is unpacked.
  static constexpr int kBusyBuffers = kWgmma ? 2 : 1;
  static constexpr int kBuffers = std::clamp(kBudget / kBufferBytes, kBusyBuffers + 1, 8);
  [[maybe_unused]] static constexpr int kBuffersAhead = kBuffers - kBusyBuffers;

  using Sums = float[kStrips][kTokens / 2];  // Of a lane.

  __device__ static int first_strip() { return (blockIdx.x * kWarps + warp_index()) * kStrips; }
};

// Computes a band of at most kTokens rows, which may be fewer than the shape allows.
template <class S, int kTokens>
class BandProduct {
  using Decoder = typename S::Decoder;
  static constexpr int kRowsOfPass = S::kThreads / 8;  // Eight threads copy a row's 128 bytes.
  static constexpr int kPasses = ceil_div(kTokens, kRowsOfPass);

 public:
  __device__ BandProduct(const Product& job, const Band& band, const BandRows<S::kTokens>& rows,
                         std::uint8_t* buffers)
      : job_(job), band_(band), inputs_(shared_address(buffers)) {
    const int warp = warp_index();
    const int first_tile = blockIdx.z * job.part_tiles;
    weights_ = buffers + S::kBuffers * S::kInputBytes + warp * S::kBuffers * S::kWarpWeightBytes;
#pragma unroll
    for (int s = 0; s < S::kStrips; ++s) {
      const int strip = min(S::first_strip() + s, job.weights.strips - 1);
      strips_[s] = job.weights.strip_at(band.expert, strip) + lane_index() * 16 +
                   Decoder::bytes_of(first_tile, job.weights.format);
    }
#pragma unroll
    for (int pass = 0; pass < kPasses; ++pass) {
      const int place = min(pass * kRowsOfPass + static_cast<int>(threadIdx.x) / 8, band.count - 1);
      const int row =
          input_row_of(job, job.column_parts > 1 ? band.first + place : rows.results[place]);
      input_rows_[pass] = reinterpret_cast<const uint4*>(job.input) + first_tile * 8 +
                          threadIdx.x % 8 +
                          static_cast<std::int64_t>(row) * job.weights.strip_tiles * 8;
    }
  }

  __device__ void run(typename S::Sums& result) {
#pragma unroll 1
    for (int column_tile = 0; column_tile < S::kBuffersAhead; ++column_tile) {
      copy_buffer(column_tile, column_tile);
    }
    if constexpr (S::kWgmma) {
      pin(sums_[0]);  // Or ptxas may clear them among the products, and then waits for each.
    }
    int buffer = 0;
    int free_buffer = S::kBuffersAhead;
#pragma unroll 1
    for (int column_tile = 0; column_tile < job_.part_tiles; ++column_tile) {
      wait_for_copies<S::kBuffersAhead - 1>();
      if constexpr (S::kWgmma) {
        publish_shared();
      }
      __syncthreads();
      typename Decoder::Share shares[S::kStrips];
#pragma unroll
      for (int s = 0; s < S::kStrips; ++s) {
        shares[s] = Decoder::load_from_span(weights_of(buffer, s), 0, job_.weights.format);
      }
      multiply_half(shares, buffer, 0);
      copy_buffer(column_tile + S::kBuffersAhead, free_buffer);
      multiply_half(shares, buffer, 1);
      buffer = buffer + 1 == S::kBuffers ? 0 : buffer + 1;
      free_buffer = free_buffer + 1 == S::kBuffers ? 0 : free_buffer + 1;
    }
    if constexpr (S::kWgmma) {
      wgmma_wait<0>();
    }
#pragma unroll
    for (int s = 0; s < S::kStrips; ++s) {
      pin(sums_[s]);
    }
    widen_sums(sums_, result);
  }

 private:
  __device__ const std::uint8_t* weights_of(int buffer, int s) const {
    return weights_ + buffer * S::kWarpWeightBytes + s * S::kStripBytes;
  }

  // Rows past the band's end are not copied. Their sums are rubbish, and are never stored.
  __device__ void copy_buffer(int column_tile, int buffer) const {
    if (column_tile < job_.part_tiles) {
#pragma unroll
      for (int pass = 0; pass < kPasses; ++pass) {
        const int row = pass * kRowsOfPass + threadIdx.x / 8;
        if (row < band_.count) {
          copy_async(inputs_ + buffer * S::kInputBytes + swizzled_offset(row, threadIdx.x % 8),
                     input_rows_[pass] + column_tile * 8);
        }
      }
      const TileFormat& format = job_.weights.format;
      const int bytes = Decoder::kHeaderBytes + Decoder::tile_bytes(format);
      const int span = Decoder::span_offset(column_tile, format);
      const int tile = Decoder::tile_offset(column_tile, format) - Decoder::kHeaderBytes;
#pragma unroll
      for (int s = 0; s < S::kStrips; ++s) {
        const std::uint32_t to = shared_address(weights_of(buffer, s)) + lane_index() * 16;
#pragma unroll
        for (int at = 0; at < S::kStripBytes; at += kWarpVectorBytes) {
          const bool is_header = at == 0 && lane_index() * 16 < Decoder::kHeaderBytes;
          if (at + lane_index() * 16 < bytes) {
            copy_async(to + at, strips_[s] + (is_header ? span : tile) + at);
          }
        }
      }
    }
    commit_copies();
  }

  // Two steps. With wgmma, the tensor cores run one half while the next is unpacked.
  __device__ void multiply_half(const typename Decoder::Share (&shares)[S::kStrips], int buffer,
                                int half) {
    std::uint32_t a[S::kStrips][2][4];
#pragma unroll
    for (int i = 0; i < 2 * S::kStrips; ++i) {
      Decoder::unpack(shares[i / 2], job_.weights.format, 2 * half + i % 2, a[i / 2][i % 2]);
      pin(a[i / 2][i % 2]);
    }
    const std::uint32_t input = inputs_ + buffer * S::kInputBytes;
    if constexpr (S::kWgmma) {
      wgmma_fence();
#pragma unroll
      for (int i = 0; i < 2 * S::kStrips; ++i) {
        const int step = i / S::kStrips;
        wgmma<kTokens>(sums_[i % S::kStrips], a[i % S::kStrips][step],
                       swizzled_operand(input + (2 * half + step) * 32));
      }
      wgmma_commit();
      wgmma_wait<1>();
    } else {
#pragma unroll
      for (int token = 0; token < kTokens; token += 8) {
        std::uint32_t b[4];
        load_matrices(
            b, input + swizzled_offset(token + lane_index() % 8, 4 * half + lane_index() / 8));
#pragma unroll
        for (int i = 0; i < 2 * S::kStrips; ++i) {
          const int step = i / S::kStrips;
          mma(sums_[i % S::kStrips] + token / 2, a[i % S::kStrips][step], b[2 * step],
              b[2 * step + 1]);
        }
      }
    }
  }

  const Product& job_;
  Band band_;
  std::uint32_t inputs_;         // [buffers, tokens, 64] in shared memory.
  const std::uint8_t* weights_;  // This warp's [buffers, strips] tiles there.
  const std::uint8_t* strips_[S::kStrips];
  const uint4* input_rows_[kPasses];
  float sums_[S::kStrips][kTokens / 2] = {};
};

template <class S>
__global__ __launch_bounds__(S::kThreads, S::kBlocksOnSm) void tiled_kernel(
    const __grid_constant__ Product job) {
  if constexpr (kCompilesWgmma || !S::kWgmma) {
    auto* buffers = dynamic_shared<std::uint8_t, kSwizzleBytes>();
    auto& rows = *reinterpret_cast<BandRows<S::kTokens>*>(buffers + S::kBuffers * S::kBufferBytes);
    wait_then_start_next();
    const Band band = find_band<S::kTokens>(job);
    if (band.count == 0) {
      return;
    }
    if (threadIdx.x < band.count) {
      const int row = result_row(job, band, threadIdx.x);
      rows.results[threadIdx.x] = row * job.column_parts + blockIdx.z;
      rows.scales[threadIdx.x] = S::Decoder::kFactor * routed_input_scale(job, row);
    }
    __syncthreads();
    // An expert's last band is half empty on average, so a short one takes a narrower product.
    constexpr int kNarrow = S::Decoder::kIsTuned || S::kTokens == 128 ? S::kTokens / 2 : S::kTokens;
    typename S::Sums sums;
    if (kNarrow < S::kTokens && band.count <= kNarrow) {
      BandProduct<S, kNarrow>(job, band, rows, buffers).run(sums);
    } else {
      BandProduct<S, S::kTokens>(job, band, rows, buffers).run(sums);
    }
    RowConstants constants[S::kStrips];
#pragma unroll
    for (int s = 0; s < S::kStrips; ++s) {
      // Of the parts of the columns, the first adds the bias.
      constants[s] = {job.weights, band.expert, S::first_strip() + s, blockIdx.z == 0};
    }
    finish_strips(job, band, rows, S::first_strip(), sums, constants);
  }
}

// Launches the job if it is of that kind.
template <class Decoder, TiledKind kKind>
void launch_tiled(Queue& queue, const TiledProduct& job, LaunchShape shape) {
  if constexpr (Decoder::kIsTuned || !kTiledShapes[static_cast<int>(kKind)].needs_tuned_decoder) {
    using S = Shape<Decoder, kKind>;
    shape.shared_bytes = S::kBuffers * S::kBufferBytes + sizeof(BandRows<S::kTokens>);
    if (job.kind == kKind) {
      enqueue(queue, tiled_kernel<S>, shape, Product{job});
    }
  }
}

}  // namespace moerun::gpu::tensor
