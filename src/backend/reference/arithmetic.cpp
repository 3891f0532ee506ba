#include "backend/reference/arithmetic.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace moerun::reference {

float sigmoid(float x) {
  return 1 / (1 + std::exp(-x));
}

float silu(float x) {
  return x * sigmoid(x);
}

float curve_at(Curve curve, float x, float sharpness) {
  switch (curve) {
    case Curve::swish:
      return x / (1 + std::exp(-sharpness * x));
    case Curve::sigmoid:
      return sigmoid(sharpness * x);
    case Curve::gelu:
      return x * sigmoid(x * (kGeluLinear + kGeluCubic * x * x));
    case Curve::relu_squared:
      break;
  }
  return x < 0 ? 0 : x * x;
}

float dot(std::span<const float> a, std::span<const float> b) {
  // Separate sums, which the compiler may keep in vector registers without reordering anything.
  constexpr std::size_t kLanes = 16;
  std::array<float, kLanes> sums{};
  const std::size_t whole = a.size() / kLanes * kLanes;
  for (std::size_t i = 0; i < whole; i += kLanes) {
    for (std::size_t lane = 0; lane < kLanes; ++lane) {
      sums[lane] += a[i + lane] * b[i + lane];
    }
  }
  const float rest = std::inner_product(a.begin() + whole, a.end(), b.begin() + whole, 0.0F);
  return std::accumulate(sums.begin(), sums.end(), rest);
}

void add_scaled(std::span<float> sum, float weight, std::span<const float> addend) {
  for (std::size_t i = 0; i < sum.size(); ++i) {
    sum[i] += weight * addend[i];
  }
}

void add_rows(Vectors& sums, float weight, const Vectors& addends) {
  for (std::size_t token = 0; token < sums.size(); ++token) {
    add_scaled(sums[token], weight, addends[token]);
  }
}

void scale(std::span<float> x, float factor) {
  for (float& value : x) {
    value *= factor;
  }
}

void multiply(std::span<float> x, std::span<const float> factors) {
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] *= factors[i];
  }
}

void normalize(const Norm& norm, std::span<float> x) {
  const std::size_t size = norm.gain.size() / norm.groups;
  const auto count = static_cast<float>(size);
  for (std::size_t index = 0; index < x.size() / size; ++index) {
    const std::span<float> group = part(x, index, size);
    if (!norm.bias.empty()) {
      const float mean = std::accumulate(group.begin(), group.end(), 0.0F) / count;
      std::ranges::transform(group, group.begin(), [mean](float value) { return value - mean; });
    }
    scale(group, 1 / std::sqrt(dot(group, group) / count + norm.epsilon));
    multiply(group, std::span(norm.gain).subspan(index % norm.groups * size));
    if (!norm.bias.empty()) {
      add_scaled(group, 1, norm.bias);
    }
  }
}

Vectors normalized(const Norm& norm, Vectors x) {
  for (std::vector<float>& token : x) {
    normalize(norm, token);
  }
  return x;
}

void rotate(const Rope& rope, int position, std::span<float> head) {
  const std::size_t half = head.size() / 2;
  for (std::size_t i = 0; i < half; ++i) {
    const float angle = static_cast<float>(position) * rope.frequencies[i];
    const float cosine = rope.amplitude * std::cos(angle);
    const float sine = rope.amplitude * std::sin(angle);
    const float first = head[i];
    const float second = head[i + half];
    head[i] = first * cosine - second * sine;
    head[i + half] = second * cosine + first * sine;
  }
}

void softmax(std::span<float> logits) {
  const float peak = std::ranges::max(logits);
  float sum = 0;
  for (float& value : logits) {
    value = std::exp(value - peak);
    sum += value;
  }
  for (float& value : logits) {
    value /= sum;
  }
}

Vectors project(ThreadPool& pool, const Linear& linear, const Vectors& x, int expert) {
  constexpr int kRowsPerTask = 16;
  const Matrix& matrix = *linear.weight;
  const std::size_t columns = matrix.columns();
  const std::int64_t first_bias = std::int64_t{expert} * matrix.rows();
  Vectors y(x.size(), std::vector<float>(matrix.rows()));
  Vectors buffers(pool.size());
  pool.parallel_for(ceil_div(matrix.rows(), kRowsPerTask), [&](std::int64_t task, int thread) {
    const int first = static_cast<int>(task) * kRowsPerTask;
    const int end = std::min(first + kRowsPerTask, matrix.rows());
    buffers[thread].resize((end - first) * columns);
    const std::span<float> weights = buffers[thread];
    matrix.read_values(expert, first, weights);
    for (std::size_t token = 0; token < x.size(); ++token) {
      for (int row = first; row < end; ++row) {
        const float bias = linear.bias.empty() ? 0 : linear.bias[first_bias + row];
        y[token][row] = dot(weights.subspan((row - first) * columns, columns), x[token]) + bias;
      }
    }
  });
  return y;
}

}  // namespace moerun::reference
