// The tier that any processor runs: 16-byte vectors, which become SSE2 or NEON.
#define MOERUN_TIER

#include "backend/cpu/code_kernels.h"

namespace moerun::cpu {
namespace {

struct Portable {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;
  using Dots [[gnu::vector_size(16)]] = std::uint16_t;  // Signed sums, which may wrap.
  using SignedWords [[gnu::vector_size(16)]] = std::int32_t;
  using SignedShorts [[gnu::vector_size(16)]] = std::int16_t;
  using SignedBytes [[gnu::vector_size(16)]] = std::int8_t;

  // The sums that stay in registers: of codes, so many vectors of rows for so many inputs, and of
  // floats, two vectors for so many inputs.
  static constexpr int kHeldVectors = 2;
  static constexpr int kHeldInputs = 4;
  static constexpr int kHeldFloatInputs = 6;

  static constexpr bool kSignedWeights = false;  // How add_products reads them.

  // Whether formats with headers get kernels of their own for one or two inputs. Here those would
  // gain little, and take long to compile.
  static constexpr bool kStreamsSpans = false;

  // Headers are often subnormal, and arithmetic on such floats would be slow.
  static Floats load_f16(const std::uint8_t* halves) {
    using Halves [[gnu::vector_size(8)]] = std::uint16_t;
    Halves loaded;
    std::memcpy(&loaded, halves, sizeof loaded);
    const SignedWords bits = __builtin_convertvector(loaded, SignedWords);
    const SignedWords magnitude = bits & 0x7fff;
    const SignedWords normal =
        ((magnitude << 13) + (112 << 23)) | ((magnitude > 0x7bff) & 0x7f800000);
    const Floats subnormal = __builtin_convertvector(magnitude, Floats) * 0x1p-24F;
    const SignedWords positive =
        magnitude < 0x400 ? reinterpret_cast<SignedWords>(subnormal) : normal;
    return reinterpret_cast<Floats>(positive | (bits ^ magnitude) << 16);
  }

  // A byte for each lane.
  static Words load_bytes(const std::uint8_t* bytes) {
    return Words{bytes[0], bytes[1], bytes[2], bytes[3]};
  }

  // The same, as E4M3 values over kE4m3Divisor. The code of NaN gives a number.
  static Floats load_e4m3(const std::uint8_t* bytes) {
    const SignedWords codes = reinterpret_cast<SignedWords>(load_bytes(bytes) << 24) >> 4;
    return reinterpret_cast<Floats>(reinterpret_cast<Words>(codes) & 0x87f00000) * 0x1p112F;
  }

  static Words repeat_word(const void* address) {
    std::uint32_t word = 0;
    std::memcpy(&word, address, sizeof word);
    return Words{} + word;
  }

  // Multiplies bytes of weights by signed ones, and adds a lane's four products to its sums, of
  // which a tier has two of 16 bits or one of 32.
  static Dots add_products(Dots sums, Words weights, Words inputs) {
    const auto left = reinterpret_cast<SignedShorts>(weights);
    const auto right = reinterpret_cast<SignedShorts>(inputs);
    return sums +
           reinterpret_cast<Dots>((left & 0xff) * (right << 8 >> 8) + (left >> 8) * (right >> 8));
  }

  // The total of each lane.
  static Floats to_floats(Dots sums) {
    const auto words = reinterpret_cast<SignedWords>(sums);
    return __builtin_convertvector((words << 16 >> 16) + (words >> 16), Floats);
  }

  // Each byte of the codes is below 16.
  [[gnu::noinline]] static Words look_up(const ByteTable& table, Words codes) {
    const auto four = [&](std::uint32_t word) -> std::uint32_t {
      return table[word & 255] | table[word >> 8 & 255] << 8 | table[word >> 16 & 255] << 16 |
             table[word >> 24] << 24;
    };
    return Words{four(codes[0]), four(codes[1]), four(codes[2]), four(codes[3])};
  }

  // For a tier whose look_up is slow: kDoubledE2m1 plus kRaise. A true comparison is -1.
  static Words raised_e2m1(Words codes) {
    const auto bytes = reinterpret_cast<SignedBytes>(codes);
    const SignedBytes low = bytes & 7;
    const SignedBytes magnitude = low + ((low > 4) & (low - 4)) + ((low == 7) & 2);
    const SignedBytes negative = bytes > 7;
    return reinterpret_cast<Words>((magnitude ^ negative) - negative + kRaise);
  }
};

}  // namespace

const Kernels& portable_kernels() {
  return kKernelsOf<Portable>;
}

}  // namespace moerun::cpu
