// How a panel's codes become bytes that Simd::add_products takes.
#pragma once

#include "backend/cpu/vectors.h"
#include "checkpoint/grid_tables.h"

namespace moerun::cpu {

// One block of a panel.
struct BlockPlace {
  const std::uint8_t* words;
  std::int64_t stride;         // From a row's word to its next.
  const std::uint8_t* scales;  // Of its group.
  int number;                  // In its row.
};

inline constexpr std::int8_t kDoubledE2m1[16] = {0, 1,  2,  3,  4,  6,  8,  12,
                                                 0, -1, -2, -3, -4, -6, -8, -12};

// For each code of four bits, bits [kShift, kShift + kBits) of kValues' entry plus kZero.
template <const auto& kValues, int kZero, int kShift = 0, int kBits = 8>
constexpr ByteTable kByteTable = [] {
  ByteTable table{};
  for (std::size_t code = 0; code < table.size(); ++code) {
    table[code] = (kValues[code] + kZero) >> kShift & ((1 << kBits) - 1);
  }
  return table;
}();

// A word for each four values of a grid, each raised by kZero.
template <const auto& kGrid, int kRowQuads, int kZero>
constexpr auto kGridQuads = [] {
  std::array<std::uint32_t, std::size(kGrid.rows) * kRowQuads> quads{};
  for (int value = 0; value < 4 * std::ssize(quads); ++value) {
    const int level = kGrid.at(value / (4 * kRowQuads), value % (4 * kRowQuads));
    quads[value / 4] |= static_cast<std::uint32_t>(level + kZero) << (value % 4 * 8);
  }
  return quads;
}();

// Each kind of codes takes kWords words a block. `quad` gives four columns of a vector of rows, as
// unsigned bytes of kBits in which kZero stands for zero. Where those may be too wide for a tier's
// sums, `nibbles` gives their low (0) or high (1) halves.
template <class Simd>
struct CodeValues {
  using Base = Vectors<Simd>;
  using Words = typename Simd::Words;

  MOERUN_TIER static Words word(const BlockPlace& block, int index, int vector) {
    return Base::template load<Words>(block.words + index * block.stride + vector * sizeof(Words));
  }

  // The index-th four of the fields of kBits that start at a word, one to a byte, and kShift bits
  // up in it.
  template <int kBits, int kShift = 0>
  MOERUN_TIER static Words fields(const BlockPlace& block, int first_word, int index, int vector) {
    constexpr int kPerByte = 8 / kBits;
    const Words words = word(block, first_word + index / kPerByte, vector);
    const int down = index % kPerByte * kBits - kShift;
    return (down >= 0 ? words >> down : words << -down) &
           (kEachByte * ((1U << kBits) - 1) << kShift);
  }

  template <int kCodeBits, bool kCentred = false>
  struct Integers {
    static constexpr int kWords = kCodeBits;
    static constexpr int kBits = kCodeBits;
    static constexpr int kZero = kCentred ? 1 << (kBits - 1) : 0;
    static constexpr int kLow = low_bits(kBits);

    MOERUN_TIER static Words quad(const BlockPlace& block, int index, int vector) {
      const Words low = fields<kLow>(block, 0, index, vector);
      if constexpr (kBits > kLow) {
        return low | fields<kBits - kLow, kLow>(block, kLow, index, vector);
      }
      return low;
    }

    MOERUN_TIER static Words nibbles(const BlockPlace& block, int index, int vector, int half) {
      if constexpr (kBits == 8) {
        return fields<4>(block, 0, 2 * index + half, vector);
      } else {
        return half == 0 ? fields<4>(block, 0, index, vector)
                         : fields<kBits - 4>(block, 4, index, vector);
      }
    }
  };

  // Twice the values, which a half in the scale undoes.
  struct E2m1 {
    static constexpr int kWords = 4;
    static constexpr int kBits = 6;
    static constexpr int kZero = kRaise;

    MOERUN_TIER static Words quad(const BlockPlace& block, int index, int vector) {
      const Words codes = fields<4>(block, 0, index, vector);
      if constexpr (requires { Simd::raised_e2m1(codes); }) {
        return Simd::raised_e2m1(codes);
      } else {
        return Simd::look_up(kByteTable<kDoubledE2m1, kZero>, codes);
      }
    }
  };

  struct Table {
    static constexpr int kWords = 4;
    static constexpr int kBits = 8;
    static constexpr int kZero = 128;

    MOERUN_TIER static Words quad(const BlockPlace& block, int index, int vector) {
      return Simd::look_up(kByteTable<kTableValues, kZero>, fields<4>(block, 0, index, vector));
    }

    MOERUN_TIER static Words nibbles(const BlockPlace& block, int index, int vector, int half) {
      return Simd::look_up(
          half == 0 ? kByteTable<kTableValues, kZero, 0, 4> : kByteTable<kTableValues, kZero, 4, 4>,
          fields<4>(block, 0, index, vector));
    }
  };

  // grid_groups.cpp reads the same bits plainly.
  template <Encoding kEncoding>
  struct SignedGrid {
    static constexpr int kWords = Format::grid(kEncoding).bits;
    static constexpr int kBits = kEncoding == Encoding::iq3_s ? 6 : 7;
    static constexpr int kZero = 1 << (kBits - 1);

    // Negates the columns whose bits are set in the low four of `signs`.
    MOERUN_TIER static Words with_signs(Words raised, Words signs) {
      Words ones = signs & 15;
      ones |= ones << 7;
      ones = (ones | ones << 14) & kEachByte;
      return (raised ^ ((ones << kBits) - ones)) + ones;
    }

    // The signs of a quad, from the low seven bits of its octet's. The eighth is their parity.
    MOERUN_TIER static Words of_octet(Words signs, int index) {
      if (index % 2 == 0) {
        return signs;
      }
      const Words high = signs >> 4 & 7;
      Words parity = signs ^ high;
      parity ^= parity << 2;
      parity ^= parity << 1;
      return high | (parity & 8);
    }

    MOERUN_TIER static Words quad(const BlockPlace& block, int index, int vector) {
      const Words rows = word(block, index / 4, vector);
      if constexpr (kEncoding == Encoding::iq2_xs) {
        const Words octet = rows >> (index / 2 % 2 * 16);
        const auto* const quads = kGridQuads<kIq2XsGrid, 2, kZero>.data() + index % 2;
        return with_signs(Base::gather(quads, (octet & 511) * 2), of_octet(octet >> 9, index));
      }
      const Words row = rows >> (index % 4 * 8) & 255;
      if constexpr (kEncoding == Encoding::iq3_xxs) {
        return with_signs(Base::gather(kGridQuads<kIq3XxsGrid, 1, kZero>.data(), row),
                          of_octet(word(block, 2, vector) >> (index / 2 * 7), index));
      }
      const Words ninth_bits =
          Simd::load_bytes(block.scales + block.number % 2 * kPanelRows + vector * Base::kLanes);
      const Words full_row = row | (ninth_bits << (8 - index) & 256);
      return with_signs(Base::gather(kGridQuads<kIq3SGrid, 1, kZero>.data(), full_row),
                        word(block, 2, vector) >> (4 * index));
    }

    MOERUN_TIER static Words nibbles(const BlockPlace& block, int index, int vector, int half) {
      return quad(block, index, vector) >> (4 * half) & (kEachByte * 15);
    }
  };
};

}  // namespace moerun::cpu
