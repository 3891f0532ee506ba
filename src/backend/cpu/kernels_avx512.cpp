// The tier of AVX-512 with VNNI. kernels_portable.cpp defines what each operation means.
#ifdef __x86_64__

#define MOERUN_TIER __attribute__((target("fma,avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")))

#include <immintrin.h>

#include "backend/cpu/code_kernels.h"

namespace moerun::cpu {
namespace {

struct Avx512 {
  using Floats [[gnu::vector_size(64)]] = float;
  using Words [[gnu::vector_size(64)]] = std::uint32_t;
  using Dots = Words;

  static constexpr int kHeldVectors = 2;
  static constexpr int kHeldInputs = 6;
  static constexpr int kHeldFloatInputs = 8;
  static constexpr bool kSignedWeights = false;
  static constexpr bool kStreamsSpans = true;

  // GCC 12 warns of an undefined value inside the conversions that take no mask.
  static constexpr __mmask16 kAll = 0xffff;

  MOERUN_TIER static __m128i load_16(const std::uint8_t* bytes) {
    return _mm_loadu_si128(reinterpret_cast<const __m128i*>(bytes));
  }

  MOERUN_TIER static Floats load_f16(const std::uint8_t* halves) {
    return _mm512_maskz_cvtph_ps(kAll,
                                 _mm256_loadu_si256(reinterpret_cast<const __m256i*>(halves)));
  }

  MOERUN_TIER static Words load_bytes(const std::uint8_t* bytes) {
    return reinterpret_cast<Words>(_mm512_maskz_cvtepu8_epi32(kAll, load_16(bytes)));
  }

  MOERUN_TIER static Floats load_e4m3(const std::uint8_t* bytes) {
    const __m256i halves = _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_16(bytes)), kE4m3Shift);
    return _mm512_maskz_cvtph_ps(kAll, halves & _mm256_set1_epi16(kE4m3Mask));
  }

  MOERUN_TIER static Words repeat_word(const void* address) {
    std::uint32_t word = 0;
    std::memcpy(&word, address, sizeof word);
    return Words{} + word;
  }

  MOERUN_TIER static Dots add_products(Dots sums, Words weights, Words inputs) {
    return reinterpret_cast<Dots>(_mm512_dpbusd_epi32(reinterpret_cast<__m512i>(sums),
                                                      reinterpret_cast<__m512i>(weights),
                                                      reinterpret_cast<__m512i>(inputs)));
  }

  MOERUN_TIER static Floats to_floats(Dots sums) {
    return _mm512_maskz_cvtepi32_ps(kAll, reinterpret_cast<__m512i>(sums));
  }

  MOERUN_TIER static Words look_up(const ByteTable& table, Words codes) {
    const __m512i tables = _mm512_maskz_broadcast_i32x4(kAll, load_16(table.data()));
    return reinterpret_cast<Words>(_mm512_shuffle_epi8(tables, reinterpret_cast<__m512i>(codes)));
  }
};

}  // namespace

const Kernels& avx512_kernels() {
  return kKernelsOf<Avx512>;
}

}  // namespace moerun::cpu

#endif
