// The kernels on floats, written once in the compiler's vector types. A tier's source file defines
// MOERUN_TIER, the attributes that let a function use its instructions, and supplies `Simd`.
// Compiler flags would not do: they also reach inline functions that other files share.
#pragma once

#include <cstring>

#include "backend/cpu/kernels.h"
#include "model/description.h"

namespace moerun::cpu {

// How far ahead of a panel's reader its bytes are requested. The processor's own prefetcher stops
// at every 4 KiB, and keeps too few lines in flight to fill a core's share of the bandwidth.
constexpr int kPrefetchBytes = 2048;

template <class Simd>
struct FloatKernels {
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  static constexpr int kLanes = sizeof(Floats) / sizeof(float);
  static constexpr int kVectors = kPanelRows / kLanes;  // Across a panel.

  template <class Vector = Floats>
  MOERUN_TIER static Vector load(const void* address) {
    Vector vector;
    std::memcpy(&vector, address, sizeof vector);
    return vector;
  }

  MOERUN_TIER static void store(float* address, Floats vector) {
    std::memcpy(address, &vector, sizeof vector);
  }

  // One float for each row of a panel.
  MOERUN_TIER static void load_rows(FloatType type, const std::uint8_t* bytes,
                                    Floats (&rows)[kVectors]) {
    if (type == FloatType::bf16) {
      for (int v = 0; v < kVectors / 2; ++v) {
        const auto pairs = load<Words>(bytes + v * sizeof(Words));
        rows[v] = reinterpret_cast<Floats>(pairs << 16);
        rows[v + kVectors / 2] = reinterpret_cast<Floats>(pairs & 0xffff0000);
      }
      return;
    }
    for (int v = 0; v < kVectors; ++v) {
      rows[v] = type == FloatType::f16 ? Simd::load_f16(bytes + v * kLanes * 2)
                                       : load(bytes + v * kLanes * 4);
    }
  }

  // Keeps the sums of `count` inputs, at most kCount, in registers.
  template <FloatType kType, int kCount>
  MOERUN_TIER static void multiply_few(const PanelProduct<float>& product, int first, int count) {
    if constexpr (kCount > 1) {
      if (count < kCount) {
        return multiply_few<kType, kCount - 1>(product, first, count);
      }
    }
    constexpr int kColumnBytes = kPanelRows * bytes_of(kType);
    const std::int64_t stride = product.sums_stride;
    float* const out = product.sums + first * stride;
    const float* inputs[kCount];
    Floats sums[kCount][kVectors];
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = product.inputs[first + i];
      for (int v = 0; v < kVectors; ++v) {
        sums[i][v] = load(out + i * stride + v * kLanes);
      }
    }
    for (std::int64_t column = product.first_column; column < product.last_column; ++column) {
      const std::uint8_t* const bytes = product.panel + column * kColumnBytes;
      __builtin_prefetch(bytes + kPrefetchBytes);
      Floats weights[kVectors];
      load_rows(kType, bytes, weights);
      for (int i = 0; i < kCount; ++i) {
        for (int v = 0; v < kVectors; ++v) {
          sums[i][v] += weights[v] * inputs[i][column];
        }
      }
    }
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < kVectors; ++v) {
        store(out + i * stride + v * kLanes, sums[i][v]);
      }
    }
  }

  template <FloatType kType>
  MOERUN_TIER static void multiply_all(const PanelProduct<float>& product) {
    constexpr int kMost = 12 / kVectors;  // Of sixteen registers.
    const int inputs = static_cast<int>(product.inputs.size());
    for (int first = 0, passes = ceil_div(inputs, kMost); passes > 0; --passes) {
      const int count = ceil_div(inputs - first, passes);
      multiply_few<kType, kMost>(product, first, count);
      first += count;
    }
  }

  MOERUN_TIER static void multiply(const PanelProduct<float>& product) {
    switch (product.format.type) {
      case FloatType::f32:
        return multiply_all<FloatType::f32>(product);
      case FloatType::f16:
        return multiply_all<FloatType::f16>(product);
      case FloatType::bf16:
        return multiply_all<FloatType::bf16>(product);
    }
  }

  // These keep a NaN in `x`.
  MOERUN_TIER static Floats at_most(Floats x, float limit) { return x > limit ? limit : x; }
  MOERUN_TIER static Floats at_least(Floats x, float limit) { return x < limit ? limit : x; }

  // Within 3e-7 of e^x from -60 to 60. Below that it is 0, which keeps slow subnormal numbers out
  // of the sums, and above it stays e^60.
  MOERUN_TIER static Floats exp(Floats x) {
    constexpr float kRange = 60;
    constexpr float kRounder = 0x1.8p23F + 127;  // Leaves a biased exponent in the low bits.
    constexpr float kLog2High = 0.693359375F;
    constexpr float kLog2Low = -2.12194440e-4F;
    x = at_most(x, kRange);
    const Floats shifted = x * 1.44269504F + kRounder;
    const Floats twos = shifted - kRounder;
    const Floats rest = x - twos * kLog2High - twos * kLog2Low;
    Floats series = rest * (1.0F / 720) + 1.0F / 120;
    for (const float coefficient : {1.0F / 24, 1.0F / 6, 0.5F, 1.0F, 1.0F}) {
      series = series * rest + coefficient;
    }
    const auto power = reinterpret_cast<Floats>(reinterpret_cast<Words>(shifted) << 23);
    return x < -kRange ? 0 : series * power;
  }

  MOERUN_TIER static void activate(const Activation& activation, std::span<float> gates,
                                   const float* ups) {
    const auto [sharpness, limit, up_offset] = activation;
    for (std::size_t i = 0; i < gates.size(); i += kLanes) {
      const Floats gate = at_most(load(&gates[i]), limit);
      const Floats up = at_least(at_most(load(&ups[i]), limit), -limit);
      store(&gates[i], gate * (up + up_offset) / (1 + exp(gate * -sharpness)));
    }
  }

  MOERUN_TIER static void absorb_scores(std::span<float, kPageTokens> scores,
                                        RunningSoftmax& softmax, std::span<float> sums) {
    Floats peaks = load(scores.data());
    for (int i = kLanes; i < kPageTokens; i += kLanes) {
      const Floats next = load(&scores[i]);
      peaks = next > peaks ? next : peaks;
    }
    float largest = softmax.largest;
    for (int lane = 0; lane < kLanes; ++lane) {
      largest = peaks[lane] > largest ? peaks[lane] : largest;
    }
    if (largest > softmax.largest) {
      const Floats decay = exp(Floats{} + (softmax.largest - largest));
      for (std::size_t i = 0; i < sums.size(); i += kLanes) {
        store(&sums[i], load(&sums[i]) * decay);
      }
      softmax = {largest, softmax.total * decay[0]};
    }
    Floats totals{};
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weights = exp(load(&scores[i]) - largest);
      store(&scores[i], weights);
      totals += weights;
    }
    for (int lane = 0; lane < kLanes; ++lane) {
      softmax.total += totals[lane];
    }
  }
};

}  // namespace moerun::cpu
