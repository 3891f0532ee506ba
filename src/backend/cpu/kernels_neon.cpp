// The tier of NEON with dot products. kernels_portable.cpp defines what each operation means.
#ifdef __aarch64__

#define MOERUN_TIER __attribute__((target("arch=armv8.2-a+dotprod")))

#include <arm_neon.h>

#include "backend/cpu/code_kernels.h"

namespace moerun::cpu {
namespace {

struct Neon {
  using Floats [[gnu::vector_size(16)]] = float;
  using Words [[gnu::vector_size(16)]] = std::uint32_t;
  using Dots = Words;

  static constexpr int kHeldVectors = 4;
  static constexpr int kHeldInputs = 4;
  static constexpr int kHeldFloatInputs = 8;
  static constexpr bool kSignedWeights = true;
  static constexpr bool kStreamsSpans = true;

  MOERUN_TIER static Floats load_f16(const std::uint8_t* halves) {
    return vcvt_f32_f16(vreinterpret_f16_u8(vld1_u8(halves)));
  }

  MOERUN_TIER static Words load_bytes(const std::uint8_t* bytes) {
    const uint8x8_t four = vget_low_u8(vreinterpretq_u8_u32(repeat_word(bytes)));
    return vmovl_u16(vget_low_u16(vmovl_u8(four)));
  }

  MOERUN_TIER static Floats load_e4m3(const std::uint8_t* bytes) {
    const int8x8_t four = vget_low_s8(vreinterpretq_s8_u32(repeat_word(bytes)));
    const int16x4_t halves = vget_low_s16(vshll_n_s8(four, kE4m3Shift));
    return vcvt_f32_f16(vreinterpret_f16_s16(halves & vdup_n_s16(kE4m3Mask)));
  }

  MOERUN_TIER static Words repeat_word(const void* address) {
    std::uint32_t word = 0;
    std::memcpy(&word, address, sizeof word);
    return vdupq_n_u32(word);
  }

  MOERUN_TIER static Dots add_products(Dots sums, Words weights, Words inputs) {
    return vreinterpretq_u32_s32(vdotq_s32(
        vreinterpretq_s32_u32(sums), vreinterpretq_s8_u32(weights), vreinterpretq_s8_u32(inputs)));
  }

  MOERUN_TIER static Floats to_floats(Dots sums) {
    return vcvtq_f32_s32(vreinterpretq_s32_u32(sums));
  }

  MOERUN_TIER static Words look_up(const ByteTable& table, Words codes) {
    return vreinterpretq_u32_u8(vqtbl1q_u8(vld1q_u8(table.data()), vreinterpretq_u8_u32(codes)));
  }
};

}  // namespace

const Kernels& neon_kernels() {
  return kKernelsOf<Neon>;
}

}  // namespace moerun::cpu

#endif
