// The recurrent mixers, token by token. A state holds the convolution's last inputs, and then the
// heads' matrices at each of the last positions.
#include <algorithm>
#include <cmath>

#include "backend/reference/history.h"
#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

std::vector<float> with_silu(std::vector<float> x) {
  std::ranges::transform(x, x.begin(), silu);
  return x;
}

// x *= curve(gate)
void apply_gate(std::span<float> x, std::span<const float> gate, Curve curve) {
  for (std::size_t i = 0; i < x.size(); ++i) {
    x[i] *= curve_at(curve, gate[i]);
  }
}

float step_of(const Decay& decay, int head, float a) {
  const float x = a + decay.bias[head];
  return std::max(x, 0.0F) + std::log1p(std::exp(-std::abs(x)));  // softplus
}

void to_unit_length(std::span<float> x) {
  scale(x, 1 / std::sqrt(dot(x, x) + 1e-6F));
}

// A head's matrix at a position, which starts as a copy of that before it.
std::span<float> next_matrix(std::span<float> state, int position, int head, int heads,
                             std::size_t size) {
  const History history(state.last(heads * size * (1 + kMaxRewind)), heads * size, 1);
  const std::span<float> matrix = part(history.at(position), head, size);
  if (position > 0) {
    std::ranges::copy(part(history.at(position - 1), head, size), matrix.begin());
  }
  return matrix;
}

}  // namespace

template <>
Vectors run(const ShortConvolution& block, const Pass& pass, const Vectors& x) {
  const auto states = pass.cache.states(pass.rows);
  const int channels = block.convolution.channels();
  Vectors y;
  for (std::vector<float>& bcx : project(pass.pool, block.input, x)) {
    multiply(part(bcx, 2, channels), part(bcx, 0, channels));
    const std::size_t token = y.size();
    y.push_back(convolve(block.convolution, states[token], pass.rows[token].position,
                         part(bcx, 2, channels)));
    multiply(y.back(), part(bcx, 1, channels));
  }
  return project(pass.pool, block.output, y);
}

template <>
Vectors run(const Mamba2& block, const Pass& pass, const Vectors& x) {
  const auto states = pass.cache.states(pass.rows);
  const int inner = block.heads * block.head_size;
  const int channels = block.convolution.channels();
  const Vectors inputs = project(pass.pool, block.input, x);  // z, the convolution's input, and a.
  Vectors xbc;
  for (std::size_t token = 0; token < x.size(); ++token) {
    const auto input = std::span(inputs[token]).subspan(inner, channels);
    xbc.push_back(
        with_silu(convolve(block.convolution, states[token], pass.rows[token].position, input)));
  }
  Vectors y(x.size(), std::vector<float>(inner));
  pass.pool.parallel_for(block.heads, [&](std::int64_t task, int) {
    const int head = static_cast<int>(task);
    const int group = head / (block.heads / block.groups);
    for (std::size_t token = 0; token < x.size(); ++token) {
      const auto matrix = next_matrix(states[token], pass.rows[token].position, head, block.heads,
                                      static_cast<std::size_t>(block.head_size) * block.state_size);
      const auto b_and_c = std::span(xbc[token]).subspan(inner);
      const auto b = part(b_and_c, group, block.state_size);
      const auto c = part(b_and_c, block.groups + group, block.state_size);
      const float step = step_of(block.decay, head, inputs[token][inner + channels + head]);
      const float kept = std::exp(-block.decay.rate[head] * step);
      for (int i = head * block.head_size; i < (head + 1) * block.head_size; ++i) {
        const auto row = part(matrix, i % block.head_size, block.state_size);
        scale(row, kept);
        add_scaled(row, step * xbc[token][i], b);
        y[token][i] = dot(row, c) + block.skip[head] * xbc[token][i];
      }
    }
  });
  for (std::size_t token = 0; token < x.size(); ++token) {
    apply_gate(y[token], inputs[token], Curve::swish);
    normalize(block.norm, y[token]);
  }
  return project(pass.pool, block.output, y);
}

template <>
Vectors run(const DeltaRule& block, const Pass& pass, const Vectors& x) {
  const auto states = pass.cache.states(pass.rows);
  const int inner = block.heads * block.value_size;
  Vectors qkv = project(pass.pool, block.qkv, x);
  const Vectors z = project(pass.pool, block.z, x);
  const Vectors a = project(pass.pool, block.a, x);
  const Vectors b = project(pass.pool, block.b, x);
  for (std::size_t token = 0; token < x.size(); ++token) {
    qkv[token] = with_silu(
        convolve(block.convolution, states[token], pass.rows[token].position, qkv[token]));
    for (int head = 0; head < 2 * block.key_heads; ++head) {
      to_unit_length(part(qkv[token], head, block.key_size));
    }
  }
  const float query_scale = 1 / std::sqrt(static_cast<float>(block.key_size));
  Vectors y(x.size(), std::vector<float>(inner));
  pass.pool.parallel_for(block.heads, [&](std::int64_t task, int) {
    const int head = static_cast<int>(task);
    const int key_head =
        block.cycles_keys ? head % block.key_heads : head / (block.heads / block.key_heads);
    for (std::size_t token = 0; token < x.size(); ++token) {
      const auto matrix = next_matrix(states[token], pass.rows[token].position, head, block.heads,
                                      static_cast<std::size_t>(block.value_size) * block.key_size);
      const auto q = part(qkv[token], key_head, block.key_size);
      const auto k = part(qkv[token], block.key_heads + key_head, block.key_size);
      const auto v = std::span(qkv[token]).last(inner);
      const float step = step_of(block.decay, head, a[token][head]);
      const float kept = std::exp(-block.decay.rate[head] * step);
      const float beta = sigmoid(b[token][head]);
      for (int i = head * block.value_size; i < (head + 1) * block.value_size; ++i) {
        const auto row = part(matrix, i % block.value_size, block.key_size);
        scale(row, kept);
        add_scaled(row, beta * (v[i] - dot(row, k)), k);
        y[token][i] = query_scale * dot(row, q);
      }
      normalize(block.norm, part(y[token], head, block.value_size));
    }
  });
  for (std::size_t token = 0; token < x.size(); ++token) {
    apply_gate(y[token], z[token], block.gate_curve);
  }
  return project(pass.pool, block.output, y);
}

}  // namespace moerun::reference
