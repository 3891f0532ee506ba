// How a lane's 32 codes of a tile are stored, and how two of them reach the halves of a register.
// Register r of a step's A operand holds two neighbouring columns of the lane's row r % 2. Read as
// bf16, each half is exactly the code's value times 2^kExponent, and times pair_factor.
#pragma once

#include "backend/gpu/kernels/common/lanes.cuh"
#include "backend/gpu/kernels/formats/tile_source.cuh"

namespace moerun::gpu {

constexpr int kTileSteps = kTileColumns / 16;
constexpr int kWarpVectorBytes = kWarpLanes * 16;  // One 16-byte load by each lane.

// The column within a tile of one half of an operand's register.
__device__ inline int operand_column(int step, int r, int half) {
  return 16 * step + 8 * (r / 2) + 2 * (lane_index() % 4) + half;
}

// A whole number up to 256 is, read as bf16, itself times this power of two.
constexpr int kIntegerExponent = -133;

template <int kCount>
struct alignas(4 * kCount) Words {
  std::uint32_t at[kCount];
};

// A lane's kWords of codes. Each four, and then the rest, lie beside those of the next lane.
template <int kWords>
struct LaneWords {
  static constexpr int kMaxBytes = kWords * 4 * kWarpLanes;
  static constexpr int kExponent = kIntegerExponent;
  static constexpr bool kIsFixed = true;  // Whether all its formats have that many bytes.
  std::uint32_t words[kWords] = {};

  __device__ static constexpr int bytes(const TileFormat& /*format*/) { return kMaxBytes; }
  __device__ static constexpr int pair_factor(int /*row*/) { return 1; }

  __device__ void load(const std::uint8_t* tile, const TileFormat& /*format*/) {
    for_each_load(tile, [&]<int kCount>(const Words<kCount>* stored, int first) {
      const Words<kCount> loaded = *stored;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        words[first + i] = loaded.at[i];
      }
    });
  }

  __device__ void store(std::uint8_t* tile, const TileFormat& /*format*/) const {
    for_each_load(tile, [&]<int kCount>(const Words<kCount>* stored, int first) {
      Words<kCount> loaded;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        loaded.at[i] = words[first + i];
      }
      *const_cast<Words<kCount>*>(stored) = loaded;
    });
  }

 private:
  template <class Use>
  __device__ static void for_each_load(const std::uint8_t* tile, const Use& use) {
    constexpr int kInFours = kWords / 4 * 4;
#pragma unroll
    for (int first = 0; first < kInFours; first += 4) {
      use(reinterpret_cast<const Words<4>*>(tile + first * 4 * kWarpLanes) + lane_index(), first);
    }
    if constexpr (kWords > kInFours) {
      const std::uint8_t* rest = tile + kInFours * 4 * kWarpLanes;
      use(reinterpret_cast<const Words<kWords - kInFours>*>(rest) + lane_index(), kInFours);
    }
  }
};

// The low halves of the words are one stream of bits, which serves the registers' low halves in
// turn, and the high halves are another.
template <int kBits>
struct PlainCodes : LaneWords<kBits> {
  static constexpr int kExponent = kBits == 16 ? 0 : kIntegerExponent;

  __device__ static constexpr int centre(const TileFormat& /*format*/) { return 1 << (kBits - 1); }

  // Odd rows of 4-bit codes are left 16 times too large, which saves a shift.
  __device__ static constexpr int pair_factor(int row) { return kBits == 4 && row == 1 ? 16 : 1; }

  __device__ void fill(const TileSource& source) {
#pragma unroll
    for (int i = 0; i < 4 * kTileSteps; ++i) {
      const std::uint32_t low = source.code(i % 2, operand_column(i / 4, i % 4, 0));
      const std::uint32_t high = source.code(i % 2, operand_column(i / 4, i % 4, 1));
      const std::uint32_t both = low | high << 16;
      const int word = i * kBits / 16;
      const int shift = i * kBits % 16;
      this->words[word] |= (both & lowest(16 - shift)) << shift;
      if (shift + kBits > 16) {
        this->words[min(word + 1, kBits - 1)] |= (both & ~lowest(16 - shift)) >> (16 - shift);
      }
    }
  }

  // The two codes of a register, one in each half.
  __device__ std::uint32_t pair(int step, int r) const {
    const int word = (4 * step + r) * kBits / 16;
    const int shift = (4 * step + r) * kBits % 16;
    if constexpr (kBits == 4) {
      return (this->words[word] >> (8 * (r / 2))) & (r % 2 == 0 ? 0x000f000f : 0x00f000f0);
    } else if constexpr (kBits == 8) {
      return __byte_perm(this->words[word], 0, r % 2 == 0 ? 0x4240 : 0x4341);
    } else if (shift + kBits <= 16) {
      return this->words[word] >> shift & lowest(kBits);
    } else {
      const std::uint32_t rest = this->words[min(word + 1, kBits - 1)] << (16 - shift);
      return (this->words[word] >> shift & lowest(16 - shift)) |
             (rest & lowest(kBits) & ~lowest(16 - shift));
    }
  }

 private:
  // So many bits of each half.
  __device__ static constexpr std::uint32_t lowest(int bits) {
    return ((1U << bits) - 1) * 0x00010001U;
  }
};

// Indices into kTableValues, which become codes of 8 bits. A word is a step, from its lowest
// nibble: the low halves of registers 0 and 1, their high halves, and then the same of 2 and 3.
struct TableCodes : LaneWords<4> {
  __device__ static constexpr int centre(const TileFormat& /*format*/) { return 128; }

  __device__ void fill(const TileSource& source) {
#pragma unroll
    for (int i = 0; i < 8 * kTileSteps; ++i) {
      const int r = i % 8 / 4 * 2 + i % 2;
      words[i / 8] |= source.code(r % 2, operand_column(i / 8, r, i / 2 % 2)) << (i % 8 * 4);
    }
  }

  // A byte permute looks up eight values, so each half of the table has one, and a third chooses.
  __device__ std::uint32_t pair(int step, int r) const {
    const std::uint32_t within_half = (words[step] & 0x77777777) >> (16 * (r / 2));
    const std::uint32_t which_half =
        (0x32103210 | (words[step] >> 1 & 0x44444444)) >> (16 * (r / 2));
    const std::uint32_t bytes =
        __byte_perm(__byte_perm(kTable<0>, kTable<4>, within_half),
                    __byte_perm(kTable<8>, kTable<12>, within_half), which_half);
    return __byte_perm(bytes, 0, r % 2 == 0 ? 0x4240 : 0x4341);
  }

 private:
  template <int kFirst>
  static constexpr std::uint32_t kTable =
      (kTableValues[kFirst] + 128U) | (kTableValues[kFirst + 1] + 128U) << 8 |
      (kTableValues[kFirst + 2] + 128U) << 16 | (kTableValues[kFirst + 3] + 128U) << 24;
};

// Codes of any width, as a low plane of 2 or 4 bits and a high one of the rest, so that no code
// straddles a word. Loading widens them to bytes.
struct PlanarCodes : PlainCodes<8> {
  static constexpr bool kIsFixed = false;

  __device__ static int bytes(const TileFormat& format) { return format.bits * kPlaneBytes; }
  __device__ static int centre(const TileFormat& format) { return 1 << (format.bits - 1); }

  __device__ void load(const std::uint8_t* tile, const TileFormat& format) {
    for_each_plane(format, [&]<int kWidth, int kLowest>(Plane<kWidth, kLowest>) {
      const auto plane = *Plane<kWidth, kLowest>::of_lane(tile);
#pragma unroll
      for (int i = 0; i < 8 * kWidth; i += kWidth) {
        words[i / kWidth] |= (plane.words[i / 8] >> (i % 8) & plane.kMask) << kLowest;
      }
    });
  }

  __device__ void store(std::uint8_t* tile, const TileFormat& format) const {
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
  __device__ static void for_each_plane(const TileFormat& format, const Use& use) {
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

  __device__ void fill(const TileSource& source) {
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
