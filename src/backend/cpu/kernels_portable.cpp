// The tier that any processor runs: 16-byte vectors, which become SSE2 or NEON.
#define MOERUN_TIER

#include "backend/cpu/code_kernels.h"

namespace moerun::cpu {
namespace {

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;
  using Shorts [[gnu::vector_size(16)]] = std::uint16_t;  // Signed sums, which may wrap.
  using SignedWords [[gnu::vector_size(16)]] = std::int32_t;
  using SignedShorts [[gnu::vector_size(16)]] = std::int16_t;
  using SignedBytes [[gnu::vector_size(16)]] = std::int8_t;

  static Floats load_f16(const std::uint8_t* halves) {
    Floats floats{};
    for (int lane = 0; lane < 4; ++lane) {
      floats[lane] = read_float(FloatType::f16, halves, lane);
    }
    return floats;
  }

  // A byte for each lane.
  static Words load_bytes(const std::uint8_t* bytes) {
    return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  static Words repeat_word(const void* address) {
    std::uint32_t word = 0;
    std::memcpy(&word, address, sizeof word);
    return Words{} + word;
  }

  // Multiplies unsigned bytes by signed ones, and adds two neighbouring products to each sum.
  static Shorts add_products(Shorts sums, Words weights, Words inputs) {
    const auto left = reinterpret_cast<SignedShorts>(weights);
    const auto right = reinterpret_cast<SignedShorts>(inputs);
    return sums +
           reinterpret_cast<Shorts>((left & 0xff) * (right << 8 >> 8) + (left >> 8) * (right >> 8));
  }

  static Floats add_pairs(Shorts pairs) {
    const auto words = reinterpret_cast<SignedWords>(pairs);
    return __builtin_convertvector((words << 16 >> 16) + (words >> 16), Floats);
  }

  // For each byte's code, twice its value plus kMxfp4Offset. A true comparison is -1.
  static Words mxfp4_values(Words codes) {
    const auto bytes = reinterpret_cast<SignedBytes>(codes);
    const SignedBytes low = bytes & 7;
    const SignedBytes magnitude = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
    const SignedBytes negative = bytes > 7;
    return reinterpret_cast<Words>((magnitude ^ negative) - negative + kMxfp4Offset);
  }
};

}  // namespace

const Kernels& portable_kernels() {
  return kKernelsOf<Portable>;
}

}  // namespace moerun::cpu
