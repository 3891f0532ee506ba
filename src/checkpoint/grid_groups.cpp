#include "checkpoint/grid_groups.h"

#include <bit>
#include <cstring>

#include "checkpoint/grid_tables.h"

namespace moerun {
namespace {

constexpr int kOctets = kGridGroup / 8;
constexpr int kRowBytes = kGridGroup / 4;  // Of the 3-bit types, before their signs.

template <class Word>
Word read_word(const std::uint8_t* words, int index) {
  Word word = 0;
  std::memcpy(&word, words + index * sizeof word, sizeof word);
  return word;
}

// The eighth sign makes the count of negative weights even.
unsigned complete_signs(unsigned seven) {
  return seven | (std::popcount(seven) & 1) << 7;
}

template <class Magnitude>
void write_octet(GridGroup& group, int octet, unsigned signs, const Magnitude& magnitude) {
  for (int i = 0; i < 8; ++i) {
    group.values[8 * octet + i] =
        static_cast<std::int8_t>((signs >> i & 1) != 0 ? -magnitude(i) : magnitude(i));
  }
}

float odd_step(unsigned nibble, float unit) {
  return static_cast<float>(1 + 2 * (nibble & 15)) * unit;
}

}  // namespace

GridGroup read_grid_group(Encoding encoding, const std::uint8_t* codes,
                          const std::uint8_t* scales) {
  GridGroup group{};
  for (int octet = 0; octet < kOctets; ++octet) {
    float& step = group.steps[octet / 2];
    if (encoding == Encoding::iq2_xs) {
      const auto word = read_word<std::uint16_t>(codes, octet);
      write_octet(group, octet, complete_signs(word >> 9),
                  [&](int i) { return kIq2XsGrid.at(word & 511, i); });
      step = odd_step(read_word<std::uint16_t>(scales, 0) >> (octet / 2 * 4), 0.125F);
    } else if (encoding == Encoding::iq3_xxs) {
      const auto word = read_word<std::uint32_t>(codes + kRowBytes, octet / 4);
      write_octet(group, octet, complete_signs(word >> (octet % 4 * 7) & 127),
                  [&](int i) { return kIq3XxsGrid.at(codes[2 * octet + i / 4], i % 4); });
      step = odd_step(word >> 28, 0.25F);
    } else {
      const auto ninth_bits = read_word<std::uint16_t>(scales, 0);
      write_octet(group, octet, codes[kRowBytes + octet], [&](int i) {
        const int index = 2 * octet + i / 4;
        return kIq3SGrid.at(codes[index] | (ninth_bits >> index & 1) << 8, i % 4);
      });
      step = odd_step(scales[2] >> (octet / 4 * 4), 1);
    }
  }
  return group;
}

}  // namespace moerun
