// Moves the codes of a block between GGUF's planes, a byte each, and our bit streams. Sizes are
// constants, so that the loops are unrolled and vectorized.
#pragma once

#include <array>
#include <cstdint>
#include <cstring>

#include "checkpoint/format.h"

namespace moerun::gguf {

using Bytes = const std::uint8_t* __restrict;

template <int kCount>
using Codes = std::array<std::uint8_t, kCount>;

template <class Word>
Word word_at(Bytes bytes) {
  Word word = 0;
  std::memcpy(&word, bytes, sizeof word);
  return word;
}

// Bit i of a byte as byte i of a word.
inline std::uint64_t bits_as_bytes(unsigned byte) {
  constexpr std::uint64_t kEach = 0x0101010101010101;
  return ((byte * kEach & 0x8040201008040201) + 0x7f * kEach) >> 7 & kEach;
}

// In each run of kRun bytes, the lowest kBits of every byte are kRun codes, the next kBits are the
// next kRun, and so on. With a shift they join the bits that the codes have.
template <int kRun, int kBits, int kShift = 0, std::size_t kCount>
void read_planes(Bytes bytes, std::array<std::uint8_t, kCount>& codes) {
  constexpr int kPlanes = 8 / kBits;
  for (std::size_t run = 0; run < kCount / (kPlanes * kRun); ++run) {
#pragma GCC unroll 8
    for (int plane = 0; plane < kPlanes; ++plane) {
      std::uint8_t* __restrict const to = &codes[(run * kPlanes + plane) * kRun];
      for (int i = 0; i < kRun; ++i) {
        const int bits = bytes[run * kRun + i] >> (plane * kBits) & ((1 << kBits) - 1);
        to[i] = (kShift == 0 ? 0 : to[i]) | bits << kShift;
      }
    }
  }
}

// Joins neighbours within a word until it has all its codes at the low end.
template <int kBits, std::size_t kCount>
void write_stream(const std::array<std::uint8_t, kCount>& codes, std::uint8_t* __restrict out) {
  if constexpr (kBits == 8) {
    std::memcpy(out, codes.data(), kCount);
  } else if constexpr (kBits == 4) {
    for (std::size_t i = 0; i < kCount / 2; ++i) {
      const auto pair = word_at<std::uint16_t>(&codes[2 * i]);
      out[i] = static_cast<std::uint8_t>(pair | pair >> 4);
    }
  } else {
    std::array<std::uint64_t, kCount / 8> words;
    for (std::size_t i = 0; i < words.size(); ++i) {
      auto word = word_at<std::uint64_t>(&codes[8 * i]);
      word = (word & 0x00ff00ff00ff00ff) | (word & 0xff00ff00ff00ff00) >> (8 - kBits);
      word = (word & 0x0000ffff0000ffff) | (word & 0xffff0000ffff0000) >> (16 - 2 * kBits);
      words[i] = (word & 0x00000000ffffffff) | (word & 0xffffffff00000000) >> (32 - 4 * kBits);
    }
    // Whole words are stored where the next covers the excess.
#pragma GCC unroll 32
    for (std::size_t i = 0; i < words.size(); ++i) {
      std::memcpy(out + i * kBits, &words[i], i * kBits + 8 <= words.size() * kBits ? 8 : kBits);
    }
  }
}

// read_planes<kRun, 4> and write_stream<4> at once, for 16 bytes. GCC does not vectorize so short
// a loop well.
template <int kRun>
void copy_nibbles(Bytes bytes, std::uint8_t* __restrict out) {
  using Pairs = std::uint16_t __attribute__((vector_size(16)));
  using Packed = std::uint8_t __attribute__((vector_size(8)));
  Pairs pairs;
  std::memcpy(&pairs, bytes, sizeof pairs);
  const auto low = __builtin_convertvector((pairs & 15) | (pairs >> 4 & 0xf0), Packed);
  const auto high = __builtin_convertvector((pairs >> 4 & 15) | (pairs >> 8 & 0xf0), Packed);
  for (int start = 0; start < 8; start += kRun / 2) {
    std::memcpy(out + 2 * start, reinterpret_cast<const char*>(&low) + start, kRun / 2);
    std::memcpy(out + 2 * start + kRun / 2, reinterpret_cast<const char*>(&high) + start, kRun / 2);
  }
}

using UnpackBlock = void (*)(Bytes block, const RowBuffers& out);

// The Unpack of a type. Rows have no padding, so a run of blocks may span several.
template <int kWeights, int kBytes, Format kFormat, UnpackBlock kUnpack>
void unpack_blocks(const std::uint8_t* blocks, std::int64_t count, const RowBuffers& out) {
  const RowBuffers start = out;
  for (std::int64_t i = 0; i < count; ++i) {
    kUnpack(blocks + i * kBytes, kFormat.with_row_scales(false).skip_rows(start, i, kWeights));
  }
}

}  // namespace moerun::gguf
