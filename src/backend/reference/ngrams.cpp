// The n-gram embedding. A state holds the last ids, which floats hold exactly, and then the
// convolution's last inputs.
#include <algorithm>
#include <cmath>

#include "backend/reference/history.h"
#include "backend/reference/operation.h"
#include "model/ngram_rows.h"

namespace moerun::reference {
namespace {

History id_history(const NgramHash& hash, std::span<float> state) {
  return {state, 1, static_cast<int>(hash.multipliers.size()) - 1};
}

std::vector<float> look_up(const NgramEmbedding& block, const HostRow& row,
                           std::span<float> state) {
  const History history = id_history(block.hash, state);
  std::vector<int> ids{row.token};
  for (int back = 1; back < std::ssize(block.hash.multipliers) && back <= row.position; ++back) {
    ids.push_back(static_cast<int>(history.at(row.position - back)[0]));
  }
  history.at(row.position)[0] = static_cast<float>(row.token);
  const std::vector<int> rows = ngram_rows(block.hash, ids);
  std::vector<float> values(rows.size() * block.table->columns());
  for (std::size_t head = 0; head < rows.size(); ++head) {
    block.table->read_values(0, rows[head], part(values, head, block.table->columns()));
  }
  return values;
}

float gate_of(float match) {
  const auto sign = static_cast<float>((match > 0) - (match < 0));
  return sigmoid(sign * std::sqrt(std::max(std::abs(match), 1e-6F)));
}

}  // namespace

template <>
Vectors run(const NgramEmbedding& block, const Pass& pass, const Vectors& x) {
  const auto states = pass.cache.states(pass.rows);
  Vectors found;
  for (std::size_t token = 0; token < x.size(); ++token) {
    found.push_back(look_up(block, pass.rows[token], states[token]));
  }
  Vectors keys = normalized(block.key_norm, project(pass.pool, block.key, found));
  const Vectors values = project(pass.pool, block.value, found);
  Vectors y;
  for (std::size_t token = 0; token < x.size(); ++token) {
    const std::size_t size = values[token].size();
    std::vector<float> gated(x[token].size());
    for (std::size_t stream = 0; stream < gated.size() / size; ++stream) {
      const auto query = std::span(x[token]).subspan(stream * size, size);
      const float gate = gate_of(dot(part(keys[token], stream, size), query));
      add_scaled(part(gated, stream, size), gate, values[token]);
    }
    std::vector<float> normed = gated;
    normalize(block.convolution_norm, normed);
    const auto state = states[token].subspan(id_history(block.hash, states[token]).floats());
    y.push_back(convolve(block.convolution, state, pass.rows[token].position, normed));
    std::ranges::transform(y.back(), y.back().begin(), silu);
    add_scaled(y.back(), 1, gated);
  }
  return y;
}

}  // namespace moerun::reference
