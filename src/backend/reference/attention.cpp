// Attention, a head at a time. A position's cache holds its keys, and then its values.
#include <algorithm>
#include <cmath>

#include "backend/reference/operation.h"

namespace moerun::reference {
namespace {

std::span<float> head_of(const Attention& block, std::span<float> heads, int head) {
  return part(heads, head, block.head_size);
}

int first_visible(const Attention& block, int position) {
  if (block.segment > 0) {
    return position - position % block.segment;
  }
  return block.window > 0 ? std::max(0, position + 1 - block.window) : 0;
}

float query_factor(const Attention& block, int position) {
  const int periods = (position + 1) / block.temperature_period;
  return 1 + block.temperature * std::log1p(static_cast<float>(periods));
}

void encode_position(const Attention& block, const std::optional<Norm>& norm, int position,
                     std::span<float> heads) {
  for (int head = 0; head < std::ssize(heads) / block.head_size; ++head) {
    if (norm) {
      normalize(*norm, head_of(block, heads, head));
    }
    if (block.rope) {
      rotate(*block.rope, position, head_of(block, heads, head));
    }
  }
}

void attend_head(const Attention& block, const Cache& cache, const HostRow& row, int head,
                 std::span<const float> query, std::span<float> out) {
  const int kv_head = head / (block.heads / block.kv_heads);
  const int first = first_visible(block, row.position);
  std::vector<float> scores;
  for (int position = first; position <= row.position; ++position) {
    scores.push_back(block.scale * dot(query, head_of(block, cache.at(row, position), kv_head)));
  }
  if (!block.sinks.empty()) {
    scores.push_back(block.sinks[head]);
  }
  softmax(scores);
  for (int position = first; position <= row.position; ++position) {
    add_scaled(out, scores[position - first],
               head_of(block, cache.at(row, position), block.kv_heads + kv_head));
  }
}

}  // namespace

template <>
Vectors run(const Attention& block, const Pass& pass, const Vectors& x) {
  Vectors queries = project(pass.pool, block.query, x);
  Vectors keys = project(pass.pool, block.key, x);
  const Vectors values = project(pass.pool, block.value, x);
  for (std::size_t token = 0; token < x.size(); ++token) {
    const HostRow& row = pass.rows[token];
    encode_position(block, block.query_norm, row.position, queries[token]);
    encode_position(block, block.key_norm, row.position, keys[token]);
    scale(queries[token], query_factor(block, row.position));
    const std::span<float> cached = pass.cache.at(row, row.position);
    std::ranges::copy(values[token], std::ranges::copy(keys[token], cached.begin()).out);
  }
  Vectors mixed(x.size(), std::vector<float>(block.query.weight->rows()));
  pass.pool.parallel_for(std::ssize(x) * block.heads, [&](std::int64_t task, int) {
    const std::int64_t token = task / block.heads;
    const int head = static_cast<int>(task % block.heads);
    attend_head(block, pass.cache, pass.rows[token], head, head_of(block, queries[token], head),
                head_of(block, mixed[token], head));
  });
  if (block.gate) {
    Vectors gates = project(pass.pool, *block.gate, x);
    for (std::size_t token = 0; token < x.size(); ++token) {
      std::ranges::transform(gates[token], gates[token].begin(), sigmoid);
      multiply(mixed[token], gates[token]);
    }
  }
  return project(pass.pool, block.output, mixed);
}

}  // namespace moerun::reference
