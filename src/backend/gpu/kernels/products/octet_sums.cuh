// How a warp multiplies tiles by rows of the input that lie in shared memory, eight to an mma.
// `lane_rows` are the addresses that the lane gives load_matrices, and `offset` is added to them.
// A lone octet has two sums, for even and odd steps, which shortens its only chain.
#pragma once

#include "backend/gpu/kernels/common/ptx.cuh"
#include "backend/gpu/kernels/formats/decoders.cuh"

namespace moerun::gpu::tensor {

constexpr int kInputTileBytes = kTileColumns * sizeof(Bf16);  // Of a row of the input.

template <class Decoder, int kOctets>
__device__ inline void multiply_tile(const typename Decoder::Share& share, const TileFormat& format,
                                     bool is_inside, const std::uint32_t* lane_rows, int offset,
                                     float (*sums)[4]) {
#pragma unroll
  for (int step = 0; step < kTileSteps; step += 2) {
    std::uint32_t a[2][4];
    Decoder::unpack(share, format, step, a[0]);
    Decoder::unpack(share, format, step + 1, a[1]);
#pragma unroll
    for (int octet = 0; octet < kOctets; ++octet) {
      std::uint32_t b[4] = {};
      if (is_inside) {
        load_matrices(b, lane_rows[octet] + offset + step * 32);
      }
      mma(sums[octet], a[0], b[0], b[1]);
      mma(sums[kOctets == 1 ? 1 : octet], a[1], b[2], b[3]);
    }
  }
}

// Past the `tiles` that are left, the last one is repeated, with inputs of zero.
template <class Decoder, int kOctets>
__device__ inline void multiply_bundle(const std::uint8_t* weights, const TileFormat& format,
                                       int tiles, const std::uint32_t* lane_rows, int offset,
                                       float (*sums)[4]) {
  constexpr int kBundle = Decoder::kBundleTiles;
  constexpr int kLoaded = Decoder::kLoadedTiles;
#pragma unroll(Decoder::kIsTuned ? kBundle / kLoaded : 1)
  for (int first = 0; first < kBundle; first += kLoaded) {
    typename Decoder::Share shares[kLoaded];
#pragma unroll
    for (int j = 0; j < kLoaded; ++j) {
      const int i = first + j;
      const bool exists = i == 0 || Decoder::kHeaderBytes > 0;
      shares[j] = Decoder::load_from_span(weights, exists ? i : min(i, tiles - 1), format);
    }
#pragma unroll
    for (int j = 0; j < kLoaded; ++j) {
      const int i = first + j;
      const bool exists = i == 0 || Decoder::kHeaderBytes > 0 || i < tiles;
      multiply_tile<Decoder, kOctets>(shares[j], format, exists, lane_rows,
                                      offset + i * kInputTileBytes, sums);
    }
  }
}

}  // namespace moerun::gpu::tensor
