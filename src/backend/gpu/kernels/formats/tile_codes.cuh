// How a lane's 32 codes of a tile are stored, and how two of them reach the halves of a register.
// Register r of a step's A operand holds two neighbouring columns of the lane's row r % 2.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/formats/packed_matrix.h"

namespace moerun::gpu {

constexpr int kTileSteps = kTileColumns / 16;
constexpr int kWarpVectorBytes = kWarpLanes * 16;  // One 16-byte load by each lane.

// The column within a tile of one half of an operand's register.
__device__ inline int operand_column(int step, int r, int half) {
  return 16 * step + 8 * (r / 2) + 2 * (lane_index() % 4) + half;
}

// A lane's kWords of codes. Each four lie beside those of the next lane.
template <int kWords>
struct LaneWords {
  static constexpr int kMaxBytes = kWords / 4 * kWarpVectorBytes;
  std::uint32_t words[kWords] = {};

  __host__ __device__ static constexpr int bytes(const Format& /*format*/) { return kMaxBytes; }

  __device__ void load(const std::uint8_t* tile, const Format& /*format*/) {
#pragma unroll
    for (int v = 0; v < kWords / 4; ++v) {
      const uint4 four = reinterpret_cast<const uint4*>(tile)[v * kWarpLanes + lane_index()];
      words[4 * v] = four.x;
      words[4 * v + 1] = four.y;
      words[4 * v + 2] = four.z;
      words[4 * v + 3] = four.w;
    }
  }

  __device__ void store(std::uint8_t* tile, const Format& /*format*/) const {
#pragma unroll
    for (int v = 0; v < kWords / 4; ++v) {
      reinterpret_cast<uint4*>(tile)[v * kWarpLanes + lane_index()] =
          make_uint4(words[4 * v], words[4 * v + 1], words[4 * v + 2], words[4 * v + 3]);
    }
  }
};

// Codes of 4, 8 or 16 bits. A word's two halves serve a register's two halves, and registers follow
// one another from the lowest bits up.
template <int kBits>
struct PlainCodes : LaneWords<kBits> {
  static constexpr int kPerHalf = 16 / kBits;

  template <class Source>
  __device__ void fill(const Source& source) {
#pragma unroll
    for (int i = 0; i < 4 * kTileSteps; ++i) {
      const std::uint32_t low = source.code(i % 2, operand_column(i / 4, i % 4, 0));
      const std::uint32_t high = source.code(i % 2, operand_column(i / 4, i % 4, 1));
      this->words[i / kPerHalf] |= (low | high << 16) << (i % kPerHalf * kBits);
    }
  }

  // The two codes of a register, one in each half. Odd rows of 4-bit codes are left
  // 16 times too large, which saves a shift.
  __device__ std::uint32_t pair(int step, int r) const {
    if constexpr (kBits == 4) {
      return (this->words[step] >> (8 * (r / 2))) & (r % 2 == 0 ? 0x000f000f : 0x00f000f0);
    } else if constexpr (kBits == 8) {
      return __byte_perm(this->words[2 * step + r / 2], 0, r % 2 == 0 ? 0x4240 : 0x4341);
    } else {
      return this->words[4 * step + r];
    }
  }

  __device__ static constexpr float pair_factor(int row) { return kBits == 4 && row == 1 ? 16 : 1; }
};

// Codes of any width, as a low plane of 2 or 4 bits and a high one of the rest, so that no code
// straddles a word. Loading widens them to bytes.
struct PlanarCodes : PlainCodes<8> {
  __host__ __device__ static constexpr int bytes(const Format& format) {
    return format.bits * kPlaneBytes;
  }

  __device__ void load(const std::uint8_t* tile, const Format& format) {
    for_each_plane(format, [&]<int kWidth, int kLowest>(Plane<kWidth, kLowest>) {
      const auto plane = *Plane<kWidth, kLowest>::of_lane(tile);
#pragma unroll
      for (int i = 0; i < 8 * kWidth; i += kWidth) {
        words[i / kWidth] |= (plane.words[i / 8] >> (i % 8) & plane.kMask) << kLowest;
      }
    });
  }

  __device__ void store(std::uint8_t* tile, const Format& format) const {
    for_each_plane(format, [&]<int kWidth, int kLowest>(Plane<kWidth, kLowest> plane) {
#pragma unroll
      for (int i = 0; i < 8 * kWidth; i += kWidth) {
        plane.words[i / 8] |= (words[i / kWidth] >> kLowest & plane.kMask) << (i % 8);
      }
      *const_cast<decltype(plane)*>(plane.of_lane(tile)) = plane;
    });
  }

 private:
  static constexpr int kPlaneBytes = kStripRows * kTileColumns / 8;  // For each bit of width.

  template <int kWidth, int kLowest>
  struct alignas(4 * kWidth) Plane {
    static constexpr std::uint32_t kMask = ((1 << kWidth) - 1) * 0x01010101;
    std::uint32_t words[kWidth] = {};

    __device__ static const Plane* of_lane(const std::uint8_t* tile) {
      return reinterpret_cast<const Plane*>(tile + kLowest * kPlaneBytes) + lane_index();
    }
  };

  template <class Use>
  __device__ static void for_each_plane(const Format& format, const Use& use) {
    format.bits < 4 ? use(Plane<2, 0>{}) : use(Plane<4, 0>{});
    if (format.bits == 3) {
      use(Plane<1, 2>{});
    } else if (format.bits == 5) {
      use(Plane<1, 4>{});
    } else if (format.bits == 6) {
      use(Plane<2, 4>{});
    } else if (format.bits == 8) {
      use(Plane<4, 4>{});
    }
  }
};

// An E4M3 byte with its sign in bit 15 and the rest in bits 10 to 4 is, read as bf16, its value
// times 2^-120. Takes the even or the odd bytes of a word.
__device__ inline std::uint32_t e4m3_pair(std::uint32_t word, bool odd) {
  const std::uint32_t high_bytes = odd ? word : word << 8;
  return (high_bytes & 0x80008000) | (high_bytes >> 4 & 0x07f007f0);
}

struct E4m3Codes : PlainCodes<8> {
  static constexpr int kExponent = -120;

  __device__ std::uint32_t pair(int step, int r) const {
    return e4m3_pair(words[2 * step + r / 2], r % 2 == 1);
  }
};

// An E2M1 code with its sign in bit 15 and the rest in bits 8 to 6 is, read as bf16, its value
// times 2^-126. The eight codes of a step are spread over a word so that nine shifts and masks
// bring them all there.
struct E2m1Codes : LaneWords<4> {
  static constexpr int kExponent = -126;

  template <class Source>
  __device__ void fill(const Source& source) {
    const auto placed = [&](int step, int r, int half) {
      const std::uint32_t code = source.code(r % 2, operand_column(step, r, half));
      return ((code & 8) << 12 | (code & 7) << 6) << (16 * half);
    };
#pragma unroll
    for (int step = 0; step < kTileSteps; ++step) {
      std::uint32_t a[4];
#pragma unroll
      for (int r = 0; r < 4; ++r) {
        a[r] = placed(step, r, 0) | placed(step, r, 1);
      }
      words[step] = a[0] | a[1] >> 6 | __funnelshift_l(a[2], a[2], 4) | (a[3] & 0x80c080c0) >> 2 |
                    (a[3] & 0x01000100) << 6;
    }
  }

  __device__ std::uint32_t pair(int step, int r) const {
    const std::uint32_t word = words[step];
    if (r == 3) {
      return (word << 2 & 0x80c080c0) | (word >> 6 & 0x01000100);
    }
    return (r == 0 ? word : r == 1 ? word << 6 : __funnelshift_r(word, word, 4)) & 0x81c081c0;
  }
};

}  // namespace moerun::gpu
