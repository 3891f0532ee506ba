// The kernels on floats; vectors.h says how a tier uses them.
#pragma once

#include <algorithm>

#include "backend/cpu/vectors.h"
#include "model/description.h"

namespace moerun::cpu {

template <class Simd>
struct FloatKernels {
  using Base = Vectors<Simd>;
  using Floats = typename Simd::Floats;
  using Words = typename Simd::Words;
  static constexpr int kLanes = Base::kLanes;
  static constexpr int kPairs = Base::kPairs;

  // A format is a policy. `column` gives a pair of vectors of a column.
  template <FloatType kType>
  struct Plain {
    static constexpr bool kHasGroups = false;
    static constexpr int kColumnBytes = kPanelRows * bytes_of(kType);

    MOERUN_TIER static void column(const std::uint8_t* bytes, int pair, const Floats*,
                                   Floats* out) {
      Base::load_pair(kType, bytes, pair, out);
    }
  };

  struct E4m3 {
    static constexpr bool kHasGroups = true;
    static constexpr int kColumnBytes = kPanelRows;

    // Those of a group, for a range of pairs. Returns the next group.
    MOERUN_TIER static const std::uint8_t* read_scales(const Format& format,
                                                       const std::uint8_t* bytes, int first,
                                                       int count, Floats* out) {
      prefetch<2 * kCacheLine>(bytes + kScalesAhead);
      for (int pair = first; pair < first + count; ++pair, out += 2) {
        if (format.has_byte_scales()) {
          out[0] = Base::load_e8m0(bytes + Base::first_row(pair, 0));
          out[1] = Base::load_e8m0(bytes + Base::first_row(pair, 1));
        } else {
          Base::load_pair(format.type, bytes, pair, out);
        }
        out[0] *= kE4m3Divisor;
        out[1] *= kE4m3Divisor;
      }
      return bytes + kPanelRows * (format.has_byte_scales() ? 1 : bytes_of(format.type));
    }

    MOERUN_TIER static void column(const std::uint8_t* bytes, int pair, const Floats* scales,
                                   Floats* out) {
      for (int half = 0; half < 2; ++half) {
        out[half] = Simd::load_e4m3(bytes + Base::first_row(pair, half)) * scales[half];
      }
    }
  };

  // Keeps in registers the sums of kWidth pairs of vectors and `count` inputs, at most kCount.
  template <class Policy, int kWidth, int kCount>
  MOERUN_TIER static void multiply_held(const PanelProduct<float>& product, int first_pair,
                                        int first, int count) {
    if constexpr (kCount > 1) {
      if (count < kCount) {
        return multiply_held<Policy, kWidth, kCount - 1>(product, first_pair, first, count);
      }
    }
    const std::int64_t stride = product.sums_stride;
    float* const out = product.sums + first * stride + first_pair * kLanes;
    const float* inputs[kCount];
    Floats sums[kCount][2 * kWidth];
    for (int i = 0; i < kCount; ++i) {
      inputs[i] = product.inputs[first + i];
      for (int v = 0; v < 2 * kWidth; ++v) {
        sums[i][v] = Base::load(out + i * stride + Base::first_row(v / 2, v % 2));
      }
    }
    const Panel& panel = product.panel;
    const Format& format = product.format;
    std::int64_t hops[kFloatStrands];  // From a column to the next.
    for (int strand = 0; strand < kFloatStrands; ++strand) {
      hops[strand] = panel.column(strand + 1) - panel.column(strand);
    }
    std::uint64_t column = product.first_column;
    const std::uint64_t last_column = product.last_column;
    const std::uint8_t* bytes = panel.column(product.first_column);
    const std::uint8_t* group = panel.scales;
    do {
      Floats scales[2 * kWidth];
      if constexpr (Policy::kHasGroups) {
        group = Policy::read_scales(format, group, first_pair, kWidth, scales);
      }
      const std::uint64_t end = Policy::kHasGroups ? column + format.group : last_column;
#pragma GCC unroll 1
      for (; column < end; bytes += hops[column++ % kFloatStrands]) {
        prefetch<Policy::kColumnBytes>(bytes + kStrandAhead);
        Floats weights[2 * kWidth];
        for (int pair = 0; pair < kWidth; ++pair) {
          Policy::column(bytes, first_pair + pair, &scales[2 * pair], &weights[2 * pair]);
        }
        for (int i = 0; i < kCount; ++i) {
          for (int v = 0; v < 2 * kWidth; ++v) {
            sums[i][v] += weights[v] * inputs[i][column];
          }
        }
      }
    } while (Policy::kHasGroups && column < last_column);
    for (int i = 0; i < kCount; ++i) {
      for (int v = 0; v < 2 * kWidth; ++v) {
        Base::store(out + i * stride + Base::first_row(v / 2, v % 2), sums[i][v]);
      }
    }
  }

  template <class Policy>
  [[gnu::noinline]] MOERUN_TIER static void multiply_as(const PanelProduct<float>& product) {
    constexpr int kMost = Simd::kHeldFloatInputs;
    const int inputs = static_cast<int>(product.inputs.size());
    if (inputs <= kMost / kPairs) {
      return multiply_held<Policy, kPairs, kMost / kPairs>(product, 0, 0, inputs);
    }
    for (int first = 0, passes = ceil_div(inputs, kMost); passes > 0; --passes) {
      const int count = ceil_div(inputs - first, passes);
      for (int pair = 0; pair < kPairs; ++pair) {
        multiply_held<Policy, 1, kMost>(product, pair, first, count);
      }
      first += count;
    }
  }

  // For more inputs than registers hold, widens a few columns at a time, once for them all.
  MOERUN_TIER static void multiply_widened(const PanelProduct<float>& product) {
    constexpr int kColumns = 128;
    constexpr int kColumnBytes = kPanelRows * sizeof(float);
    const Format& format = product.format;
    alignas(kCacheLine) float weights[kColumns][kPanelRows];
    std::array<const float*, kBatchInputs> inputs;
    PanelProduct<float> widened = product;
    widened.panel = {reinterpret_cast<std::uint8_t*>(weights), kColumnBytes,
                     kFloatStrands * kColumnBytes};
    widened.inputs = std::span(inputs).first(product.inputs.size());
    const std::uint8_t* group = product.panel.scales;
    Floats scales[2 * kPairs]{};
    for (int first = 0, group_end = 0; first < product.last_column; first += kColumns) {
      widened.last_column = std::min(kColumns, product.last_column - first);
      for (int column = 0; column < widened.last_column; ++column) {
        if (first + column == group_end) {
          group = E4m3::read_scales(format, group, 0, kPairs, scales);
          group_end += format.group;
        }
        const std::uint8_t* const bytes = product.panel.column(first + column);
        prefetch<kPanelRows>(bytes + kStrandAhead);
        for (int pair = 0; pair < kPairs; ++pair) {
          Floats halves[2];
          E4m3::column(bytes, pair, &scales[2 * pair], halves);
          Base::store(&weights[column][Base::first_row(pair, 0)], halves[0]);
          Base::store(&weights[column][Base::first_row(pair, 1)], halves[1]);
        }
      }
      std::ranges::transform(product.inputs, inputs.begin(),
                             [&](const float* input) { return input + first; });
      multiply_as<Plain<FloatType::f32>>(widened);
    }
  }

  MOERUN_TIER static void multiply(const PanelProduct<float>& product) {
    if (product.format.encoding != Encoding::floats) {
      return product.inputs.size() <= Simd::kHeldFloatInputs ? multiply_as<E4m3>(product)
                                                             : multiply_widened(product);
    }
    switch (product.format.type) {
      case FloatType::f32:
        return multiply_as<Plain<FloatType::f32>>(product);
      case FloatType::f16:
        return multiply_as<Plain<FloatType::f16>>(product);
      case FloatType::bf16:
        return multiply_as<Plain<FloatType::bf16>>(product);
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

  MOERUN_TIER static Floats curve_times(Curve curve, float sharpness, Floats x, Floats factor) {
    switch (curve) {
      case Curve::swish:
        return x * factor / (1 + exp(x * -sharpness));
      case Curve::sigmoid:
        return factor / (1 + exp(x * -sharpness));
      case Curve::gelu:
        return x * factor / (1 + exp(-x * (kGeluLinear + kGeluCubic * x * x)));
      case Curve::relu_squared:
        break;
    }
    x = at_least(x, 0);
    return x * x * factor;
  }

  MOERUN_TIER static void activate(const Activation& activation, std::span<float> gates,
                                   const float* ups) {
    const auto [sharpness, limit, up_offset, curve] = activation;
    for (std::size_t i = 0; i < gates.size(); i += kLanes) {
      const Floats gate = at_most(Base::load(&gates[i]), limit);
      const Floats factor = ups == nullptr
                                ? Floats{} + 1
                                : at_least(at_most(Base::load(&ups[i]), limit), -limit) + up_offset;
      Base::store(&gates[i], curve_times(curve, sharpness, gate, factor));
    }
  }

  MOERUN_TIER static void silu(std::span<float> values) {
    for (std::size_t i = 0; i < values.size(); i += kLanes) {
      const Floats value = Base::load(&values[i]);
      Base::store(&values[i], value / (1 + exp(-value)));
    }
  }

  MOERUN_TIER static void multiply_add(const float* __restrict left, const float* __restrict right,
                                       std::span<float> sums) {
    for (std::size_t i = 0; i < sums.size(); ++i) {
      sums[i] += left[i] * right[i];
    }
  }

  MOERUN_TIER static void advance_state(const StateUpdate& update) {
    constexpr int kCount = std::min(4, kStateColumns / kLanes);  // Vectors of columns at a time.
    constexpr int kRowsAhead = 16;
    const auto [state, key_size, key, query, values, kept, strength, corrects, results] = update;
    for (int column = 0; column < kStateColumns; column += kCount * kLanes) {
      Floats recalled[kCount] = {};
      for (int row = 0; corrects && row < key_size; ++row) {
        for (int v = 0; v < kCount; ++v) {
          recalled[v] += Base::load(state + row * kStateColumns + column + v * kLanes) * key[row];
        }
      }
      Floats added[kCount];
      for (int v = 0; v < kCount; ++v) {
        added[v] = (Base::load(values + column + v * kLanes) - recalled[v] * kept) * strength;
      }
      Floats sums[kCount] = {};
      for (int row = 0; row < key_size; ++row) {
        prefetch<kCount * sizeof(Floats)>(state + (row + kRowsAhead) * kStateColumns + column);
        const float key_element = key[row];
        const float query_element = query[row];
        for (int v = 0; v < kCount; ++v) {
          float* const place = state + row * kStateColumns + column + v * kLanes;
          const Floats next = Base::load(place) * kept + added[v] * key_element;
          Base::store(place, next);
          sums[v] += next * query_element;
        }
      }
      for (int v = 0; v < kCount; ++v) {
        Base::store(results + column + v * kLanes, sums[v]);
      }
    }
  }

  MOERUN_TIER static void absorb_scores(std::span<float, kPageTokens> scores,
                                        RunningSoftmax& softmax, std::span<float> sums) {
    Floats peaks = Base::load(scores.data());
    for (int i = kLanes; i < kPageTokens; i += kLanes) {
      const Floats next = Base::load(&scores[i]);
      peaks = next > peaks ? next : peaks;
    }
    const float largest = std::max(softmax.largest, Base::largest_lane(peaks));
    if (largest > softmax.largest) {
      const Floats decay = exp(Floats{} + (softmax.largest - largest));
      for (std::size_t i = 0; i < sums.size(); i += kLanes) {
        Base::store(&sums[i], Base::load(&sums[i]) * decay);
      }
      softmax = {largest, softmax.total * decay[0]};
    }
    Floats totals{};
    for (int i = 0; i < kPageTokens; i += kLanes) {
      const Floats weights = exp(Base::load(&scores[i]) - largest);
      Base::store(&scores[i], weights);
      totals += weights;
    }
    softmax.total += Base::sum_of_lanes(totals);
  }
};

}  // namespace moerun::cpu
