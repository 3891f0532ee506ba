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
  using Shorts [[gnu::vector_size(32)]] = std::uint16_t;

  MOERUN_TIER static Floats load_f16(const std::uint8_t* halves) {
    return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(halves)));
  }

  MOERUN_TIER static Words load_bytes(const std::uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(bytes)));
  }

  MOERUN_TIER static Words repeat_word(const void* address) {
    return reinterpret_cast<Words>(_mm256_broadcast_ss(static_cast<const float*>(address)));
  }

  MOERUN_TIER static Shorts add_products(Shorts sums, Words weights, Words inputs) {
    sums += reinterpret_cast<Shorts>(_mm256_maddubs_epi16(reinterpret_cast<__m256i>(weights),
                                                          reinterpret_cast<__m256i>(inputs)));
    asm("" : "+x"(sums));  // Keeps the compiler from regrouping a chain of sums, and spilling it.
    return sums;
  }

  MOERUN_TIER static Floats add_pairs(Shorts pairs) {
    return _mm256_cvtepi32_ps(
        _mm256_madd_epi16(reinterpret_cast<__m256i>(pairs), _mm256_set1_epi16(1)));
  }

  MOERUN_TIER static Words mxfp4_values(Words codes) {
    const __m128i doubled = _mm_setr_epi8(0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12);
    const __m128i raised = _mm_add_epi8(doubled, _mm_set1_epi8(kMxfp4Offset));
    return reinterpret_cast<Words>(
        _mm256_shuffle_epi8(_mm256_set_m128i(raised, raised), reinterpret_cast<__m256i>(codes)));
  }
};

}  // namespace

const Kernels& avx2_kernels() {
  return kKernelsOf<Avx2>;
}

}  // namespace moerun::cpu

#endif
