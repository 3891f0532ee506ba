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

  // Of each word's low byte.
  MOERUN_TIER static Floats from_e4m3(Words bytes) {
    const Words code = bytes & 0x7f;
    const auto normal = reinterpret_cast<Floats>((code << 20) + (120 << 23));
    const Floats subnormal = normal * 2 - 0x1p-6F;  // The smaller one just where it applies.
    const auto magnitude = reinterpret_cast<Words>(subnormal < normal ? subnormal : normal);
    return reinterpret_cast<Floats>(magnitude | (bytes >> 7 << 31) |
                                    reinterpret_cast<Words>(code == 0x7f));
  }

  // A byte for each lane, which is a float's exponent.
  MOERUN_TIER static Floats load_e8m0(const std::uint8_t* bytes) {
    return reinterpret_cast<Floats>(Simd::load_bytes(bytes) << 23);
  }

  // Decodes one group at a time into a small panel of floats, for all the inputs.
  MOERUN_TIER static void multiply_mxfp8(const PanelProduct<float>& product) {
    alignas(64) float weights[kBlockColumns][kPanelRows];
    const float* inputs[kBatchInputs];
    PanelProduct<float> part = product;
    part.panel = reinterpret_cast<const std::uint8_t*>(weights);
    part.last_column = kBlockColumns;
    part.inputs = {inputs, product.inputs.size()};
    const std::uint8_t* group = product.panel;
    for (int start = 0; start < product.last_column; start += kBlockColumns) {
      decode_mxfp8(group, weights);
      group += kPanelRows * (1 + kBlockColumns);
      for (std::size_t i = 0; i < product.inputs.size(); ++i) {
        inputs[i] = product.inputs[i] + start;
      }
      multiply_all<FloatType::f32>(part);
    }
  }

  MOERUN_TIER static void decode_mxfp8(const std::uint8_t* group,
                                       float (&weights)[kBlockColumns][kPanelRows]) {
    for (int column = 0; column < kBlockColumns; column += 4) {
      const std::uint8_t* const words = group + (1 + column) * kPanelRows;
      __builtin_prefetch(words + kPrefetchBytes);
      for (int v = 0; v < kVectors; ++v) {
        const Floats scales = load_e8m0(group + v * kLanes);
        const auto codes = load<Words>(words + v * sizeof(Words));
        for (int byte = 0; byte < 4; ++byte) {
          store(&weights[column + byte][v * kLanes], from_e4m3(codes >> (8 * byte)) * scales);
        }
      }
    }
  }

  MOERUN_TIER static void multiply(const PanelProduct<float>& product) {
    if (product.format.encoding == Encoding::mxfp8) {
      return multiply_mxfp8(product);
    }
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

  MOERUN_TIER static void silu(std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); i += kLanes) {
      const Floats value = load(&values[i]);
      store(&values[i], value / (1 + exp(-value)));
    }
  }

  MOERUN_TIER static void multiply_add(const float* __restrict left, const float* __restrict right,
                                       std::span<float> sums) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += left[i] * right[i];
    }
  }

  MOERUN_TIER static void advance_state(const StateUpdate& update) {
    constexpr int kCount = 4;  // Vectors of columns at a time.
    const auto [state, key_size, key, query, values, kept, strength, corrects, results] = update;
    for (int column = 0; column < kStateColumns; column += kCount * kLanes) {
      Floats recalled[kCount] = {};
      for (int row = 0; corrects && row < key_size; ++row) {
        for (int v = 0; v < kCount; ++v) {
          recalled[v] += load(state + row * kStateColumns + column + v * kLanes) * key[row];
        }
      }
      Floats added[kCount];
      for (int v = 0; v < kCount; ++v) {
        added[v] = (load(values + column + v * kLanes) - recalled[v] * kept) * strength;
      }
      Floats sums[kCount] = {};
      for (int row = 0; row < key_size; ++row) {
        const float key_element = key[row];
        const float query_element = query[row];
        for (int v = 0; v < kCount; ++v) {
          float* const place = state + row * kStateColumns + column + v * kLanes;
          const Floats next = load(place) * kept + added[v] * key_element;
          store(place, next);
          sums[v] += next * query_element;
        }
      }
      for (int v = 0; v < kCount; ++v) {
        store(results + column + v * kLanes, sums[v]);
      }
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
