// The AVX2 tier. kernels_portable.cpp defines what each operation means.
#ifdef __x86_64__

#define MOERUN_TIER __attribute__((target("avx2,fma,f16c")))

#include <immintrin.h>

#include "backend/cpu/code_kernels.h"

namespace moerun::cpu {
namespace {

struct Avx2 {
  using Floats [[gnu::vector_size(32)]] = float;
  using Words [[gnu::vector_size(32)]] = std::uint32_t;
  using Dots [[gnu::vector_size(32)]] = std::uint16_t;

  static constexpr int kHeldVectors = 2;
  static constexpr int kHeldInputs = 4;
  static constexpr int kHeldFloatInputs = 6;
  static constexpr bool kSignedWeights = false;
  static constexpr bool kStreamsSpans = true;

  MOERUN_TIER static Floats load_f16(const std::uint8_t* halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
  }

  MOERUN_TIER static Words load_bytes(const std::uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
  }

  MOERUN_TIER static Floats load_e4m3(const std::uint8_t* bytes) {
    const __m128i halves = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(bytes)), kE4m3Shift);
    return _mm256_cvtph_ps(halves & _mm_set1_epi16(kE4m3Mask));
  }

  MOERUN_TIER static Words repeat_word(const void* address) {
    return reinterpret_cast<Words>(_mm256_broadcast_ss(static_cast<const float*>(address)));
  }

  MOERUN_TIER static Dots add_products(Dots sums, Words weights, Words inputs) {
    sums += reinterpret_cast<Dots>(_mm256_maddubs_epi16(reinterpret_cast<__m256i>(weights),
                                                        reinterpret_cast<__m256i>(inputs)));
    asm("" : "+x"(sums));  // Keeps the compiler from regrouping a chain of sums, and spilling it.
    return sums;
  }

  MOERUN_TIER static Floats to_floats(Dots sums) {
    return _mm256_cvtepi32_ps(
        _mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1)));
  }

  MOERUN_TIER static Words look_up(const ByteTable& table, Words codes) {
    const __m128i bytes = _mm_loadu_si128(reinterpret_cast<const __m128i*>(table.data()));
    return reinterpret_cast<Words>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bytes), reinterpret_cast<__m256i>(codes)));
  }
};

}  // namespace

const Kernels& avx2_kernels() {
  return kKernelsOf<Avx2>;
}

}  // namespace moerun::cpu

#endif
