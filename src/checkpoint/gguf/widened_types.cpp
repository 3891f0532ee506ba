#include "checkpoint/gguf/widened_types.h"

#include <bit>

#include "checkpoint/gguf/widened_grids.h"

namespace moerun::gguf {
namespace {

constexpr int kOctets = kSpanColumns / 8;
constexpr std::uint64_t kEachByte = 0x0101010101010101;

// Each row of a grid as eight bytes, which are `factor` times its values plus `offset`.
template <int kRows>
constexpr std::array<std::uint64_t, kRows> as_bytes(const Grid<kRows, 8, 2>& grid, int factor,
                                                    int offset) {
  std::array<std::uint64_t, kRows> rows{};
  for (int row = 0; row < kRows; ++row) {
    for (int i = 0; i < 8; ++i) {
      rows[row] |= static_cast<std::uint64_t>(factor * grid.at(row, i) + offset) << (8 * i);
    }
  }
  return rows;
}

constexpr auto kIq1Codes = as_bytes(kIq1SGrid, 8, 32);
constexpr auto kIq2XxsCodes = as_bytes(kIq2XxsGrid, 1, 128);
constexpr auto kIq2SCodes = as_bytes(kIq2SGrid, 1, 128);

// A row of IQ1's grid lies one eighth above or below its values.
void write_iq1_octet(Codes<kSpanColumns>& codes, int octet, int row, bool is_below) {
  const std::uint64_t word = is_below ? kIq1Codes[row] - kEachByte : kIq1Codes[row] + kEachByte;
  std::memcpy(&codes[8 * octet], &word, sizeof word);
}

// 128 + magnitude becomes 128 - magnitude by two's complement, which carries out of no byte.
void write_iq2_octet(std::uint8_t* codes, int octet, std::uint64_t row, unsigned signs) {
  const std::uint64_t ones = bits_as_bytes(signs);
  const std::uint64_t word = (row ^ ones * 255) + ones;
  std::memcpy(codes + 8 * octet, &word, sizeof word);
}

std::uint8_t odd(unsigned scale) {
  return static_cast<std::uint8_t>(2 * scale + 1);
}

}  // namespace

// d; 32 low bytes of rows; and for each 32 weights a word of 4 x 3 high bits, a scale and a side.
void widen_iq1_s(Bytes block, const RowBuffers& out) {
  Codes<kSpanColumns> codes;
  for (int octet = 0; octet < kOctets; ++octet) {
    const auto word = word_at<std::uint16_t>(block + 34 + octet / 4 * 2);
    const int row = block[2 + octet] | (word >> (octet % 4 * 3) & 7) << 8;
    write_iq1_octet(codes, octet, row, word >> 15 != 0);
    out.scales[octet / 2] = odd(word >> 12 & 7);
  }
  write_stream<6>(codes, out.codes);
  std::memcpy(out.headers, block, 2);
}

// 32 low bytes of rows; a nibble for each of 3 high bits and a side; and four words, each of 4
// scales and a nibble of d.
void widen_iq1_m(Bytes block, const RowBuffers& out) {
  Codes<kSpanColumns> codes;
  for (int octet = 0; octet < kOctets; ++octet) {
    const int nibble = block[32 + octet / 2] >> (octet % 2 * 4);
    write_iq1_octet(codes, octet, block[octet] | (nibble & 7) << 8, (nibble & 8) != 0);
  }
  write_stream<6>(codes, out.codes);
  std::uint16_t d = 0;
  for (int index = 0; index < 4; ++index) {
    const auto word = word_at<std::uint16_t>(block + 48 + 2 * index);
    d |= word >> 12 << (4 * index);
    for (int i = 0; i < 4; ++i) {
      out.scales[4 * index + i] = odd(word >> (3 * i) & 7);
    }
  }
  std::memcpy(out.headers, &d, sizeof d);
}

// d; and for each 32 weights four rows, and a word of 4 x 7 signs and a scale. The eighth sign
// makes the count of negative weights even.
void widen_iq2_xxs(Bytes block, const RowBuffers& out) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const std::uint8_t* const fields = block + 2 + octet / 4 * 8;
    const auto word = word_at<std::uint32_t>(fields + 4);
    const unsigned signs = word >> (octet % 4 * 7) & 127;
    write_iq2_octet(out.codes, octet, kIq2XxsCodes[fields[octet % 4]],
                    signs | (std::popcount(signs) & 1) << 7);
    out.scales[octet / 2] = odd(word >> 28);
  }
  std::memcpy(out.headers, block, 2);
}

// d; 32 low bytes of rows; 32 bytes of signs; 2 high bits of each row; a nibble for each scale.
void widen_iq2_s(Bytes block, const RowBuffers& out) {
  for (int octet = 0; octet < kOctets; ++octet) {
    const int row = block[2 + octet] | (block[66 + octet / 4] >> (octet % 4 * 2) & 3) << 8;
    write_iq2_octet(out.codes, octet, kIq2SCodes[row], block[34 + octet]);
    out.scales[octet / 2] = odd(block[74 + octet / 4] >> (octet / 2 % 2 * 4) & 15);
  }
  std::memcpy(out.headers, block, 2);
}

}  // namespace moerun::gguf
