#include "backend/reference/blocks.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

#include "backend/routing.h"

namespace moerun::reference {
namespace {

float activate(const Activation& activation, float gate, float up) {
  const float g = std::min(gate, activation.limit);
  const float u = std::clamp(up, -activation.limit, activation.limit);
  return g / (1 + std::exp(-activation.sharpness * g)) * (u + activation.up_offset);
}

Vectors run_shared(ThreadPool& pool, const SharedExpert& shared, const Vectors& x) {
  Vectors y = run_mlp(pool, shared.mlp, x);
  if (shared.gate) {
    const Vectors gates = project(pool, *shared.gate, x);
    for (std::size_t token = 0; token < x.size(); ++token) {
      scale(y[token], logistic(gates[token][0]));
    }
  }
  return y;
}

}  // namespace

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
  const auto count = static_cast<float>(x.size());
  if (!norm.bias.empty()) {
    const float mean = std::accumulate(x.begin(), x.end(), 0.0F) / count;
    std::ranges::transform(x, x.begin(), [mean](float value) { return value - mean; });
  }
  scale(x, 1 / std::sqrt(dot(x, x) / count + norm.epsilon));
  multiply(x, norm.gain);
  if (!norm.bias.empty()) {
    add_scaled(x, 1, norm.bias);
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

Vectors run_mlp(ThreadPool& pool, const GatedMlp& mlp, const Vectors& x, int expert) {
  Vectors inner = project(pool, mlp.gate, x, expert);
  const Vectors up = project(pool, mlp.up, x, expert);
  for (std::size_t token = 0; token < x.size(); ++token) {
    for (int i = 0; i < mlp.width(); ++i) {
      inner[token][i] = activate(mlp.activation, inner[token][i], up[token][i]);
    }
  }
  return project(pool, mlp.down, inner, expert);
}

Routing route(ThreadPool& pool, const RoutedExperts& block, const Vectors& x) {
  const std::size_t top_k = block.top_k;
  Routing routing{std::vector<int>(x.size() * top_k), std::vector<float>(x.size() * top_k)};
  const Vectors logits = project(pool, block.router, x);
  for (std::size_t token = 0; token < x.size(); ++token) {
    route_token(block, logits[token], std::span(routing.experts).subspan(token * top_k, top_k),
                part(routing.weights, token, top_k));
  }
  return routing;
}

Vectors run_experts(ThreadPool& pool, const RoutedExperts& block, const Routing& routing,
                    const Vectors& x) {
  const bool on_input = block.rule == RouterRule::sigmoid_on_input;
  Vectors y = block.shared
                  ? run_shared(pool, *block.shared, x)
                  : Vectors(x.size(), std::vector<float>(block.experts.down.weight->rows()));
  for (int expert = 0; expert < block.count(); ++expert) {
    std::vector<std::size_t> choices;
    Vectors inputs;
    for (std::size_t choice = 0; choice < routing.experts.size(); ++choice) {
      if (routing.experts[choice] == expert) {
        choices.push_back(choice);
        inputs.push_back(x[choice / block.top_k]);
        scale(inputs.back(), on_input ? routing.weights[choice] : 1);
      }
    }
    if (inputs.empty()) {
      continue;
    }
    const Vectors outputs = run_mlp(pool, block.experts, inputs, expert);
    for (std::size_t i = 0; i < choices.size(); ++i) {
      const float weight = on_input ? block.weight_scale : routing.weights[choices[i]];
      add_scaled(y[choices[i] / block.top_k], weight, outputs[i]);
    }
  }
  return y;
}

}  // namespace moerun::reference
