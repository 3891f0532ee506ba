// Attention, a head at a time. A position's cache holds its keys, its values, and then
// its share of its group's key for any indexer.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "backend/host_cache_codes.h"
#include "backend/reference/history.h"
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
  return block.window > 0 ? std::max(0, position + 1 - block.window)
                          : std::min(block.first_seen, position);
}

float query_factor(const Attention& block, int position) {
  const int periods = (position + 1) / block.temperature_period;
  return 1 + block.temperature * std::log1p(static_cast<float>(periods));
}

void encode_position(const std::optional<Norm>& norm, const RopePtr& rope, int position,
                     std::span<float> heads) {
  if (norm) {
    normalize(*norm, heads);
  }
  const std::size_t size = rope ? 2 * rope->frequencies.size() : 0;
  for (std::size_t head = 0; rope && head < heads.size() / size; ++head) {
    rotate(*rope, position, part(heads, head, size));
  }
}

void round_to_codes(std::span<float> head, std::span<const float> guide = {}) {
  for (std::size_t first = 0; first < head.size(); first += kCacheGroup) {
    const float scale =
        group_scale(cache_group(head, first), guide.empty() ? guide : cache_group(guide, first));
    for (float& value : cache_group(head, first)) {
      value = cache_code(value, scale) * scale;
    }
  }
}

void round_as_q8(const Attention& block, std::span<float> queries, std::span<float> cached) {
  for (int head = 0; head < block.heads; ++head) {
    spread_head(head_of(block, queries, head));
  }
  for (int head = 0; head < block.kv_heads; ++head) {
    spread_head(head_of(block, cached, head));
    const std::span<float> own_queries = part(queries, head, queries.size() / block.kv_heads);
    round_to_codes(head_of(block, cached, head), guide_of(own_queries, block.head_size));
    const std::span<float> value = head_of(block, cached, block.kv_heads + head);
    spread_groups(value);
    round_to_codes(value);
    spread_groups(value);
  }
}

// An element of the key of the group that starts at `first`.
float& group_key(const Indexer& indexer, const Cache& cache, const HostRow& row, int first,
                 int element) {
  const int share = ceil_div(indexer.head_size, indexer.group_size);
  return cache.at(row, first + element / share).last(share)[element % share];
}

// Caches the key of each group that these tokens make whole.
void index_keys(const Indexer& indexer, const Pass& pass, const Vectors& x) {
  const auto states = pass.cache.states(pass.rows);
  const Vectors keys = project(pass.pool, indexer.key, x);
  for (std::size_t token = 0; token < x.size(); ++token) {
    const HostRow& row = pass.rows[token];
    const History history(states[token], indexer.head_size, indexer.group_size - 1);
    if ((row.position + 1) % indexer.group_size == 0) {
      const int first = row.position + 1 - indexer.group_size;
      std::vector<float> mean = keys[token];
      for (int position = first; position < row.position; ++position) {
        add_scaled(mean, 1, history.at(position));
      }
      scale(mean, 1 / static_cast<float>(indexer.group_size));
      encode_position(indexer.key_norm, indexer.rope, first, mean);
      for (int element = 0; element < indexer.head_size; ++element) {
        group_key(indexer, pass.cache, row, first, element) = mean[element];
      }
    }
    std::ranges::copy(keys[token], history.at(row.position).begin());
  }
}

std::vector<int> positions_from(int first, int end) {
  std::vector<int> positions(end - first);
  std::iota(positions.begin(), positions.end(), first);
  return positions;
}

// What a token sees, by its indexer's queries. A product that is NaN counts as 0.
std::vector<int> choose_positions(const Indexer& indexer, const Cache& cache, const HostRow& row,
                                  std::span<float> queries) {
  encode_position(indexer.query_norm, indexer.rope, row.position, queries);
  const int size = indexer.group_size;
  const int whole = (row.position + 1) / size;
  std::vector<float> scores(whole);
  std::vector<float> key(indexer.head_size);
  for (int group = 0; group < whole; ++group) {
    for (int element = 0; element < indexer.head_size; ++element) {
      key[element] = group_key(indexer, cache, row, group * size, element);
    }
    for (int head = 0; head < indexer.heads; ++head) {
      scores[group] += std::max(0.0F, dot(part(queries, head, key.size()), key));
    }
  }
  std::vector<int> groups = positions_from(0, whole);
  std::ranges::stable_sort(groups, std::greater(), [&](int group) { return scores[group]; });
  groups.resize(std::min(whole, indexer.budget));
  std::vector<int> positions = positions_from(whole * size, row.position + 1);
  for (const int group : groups) {
    std::ranges::copy(positions_from(group * size, (group + 1) * size),
                      std::back_inserter(positions));
  }
  return positions;
}

void attend_head(const Attention& block, const Cache& cache, const HostRow& row, int head,
                 std::span<const int> visible, std::span<const float> query, std::span<float> out) {
  const int kv_head = head / (block.heads / block.kv_heads);
  std::vector<float> scores;
  for (const int position : visible) {
    scores.push_back(block.scale * dot(query, head_of(block, cache.at(row, position), kv_head)));
  }
  if (!block.sinks.empty()) {
    scores.push_back(block.sinks[head]);
  }
  softmax(scores);
  for (std::size_t index = 0; index < visible.size(); ++index) {
    add_scaled(out, scores[index],
               head_of(block, cache.at(row, visible[index]), block.kv_heads + kv_head));
  }
}

}  // namespace

template <>
Vectors run(const Attention& block, const Pass& pass, const Vectors& x) {
  Vectors queries = project(pass.pool, block.query, x);
  Vectors keys = project(pass.pool, block.key, x);
  Vectors values = block.value.weight ? project(pass.pool, block.value, x) : keys;
  if (block.value_norm) {
    values = normalized(*block.value_norm, values);
  }
  for (std::size_t token = 0; token < x.size(); ++token) {
    const HostRow& row = pass.rows[token];
    encode_position(block.query_norm, block.rope, row.position, queries[token]);
    encode_position(block.key_norm, block.rope, row.position, keys[token]);
    scale(queries[token], query_factor(block, row.position));
    const std::span<float> cached = pass.cache.at(row, row.position);
    std::ranges::copy(values[token], std::ranges::copy(keys[token], cached.begin()).out);
    if (pass.cache.type() == CacheType::q8) {
      round_as_q8(block, queries[token], cached);
    }
  }
  std::vector<std::vector<int>> chosen(x.size());
  if (const std::optional<Indexer>& indexer = block.indexer) {
    index_keys(*indexer, pass, x);
    Vectors index_queries = project(pass.pool, indexer->query, x);
    pass.pool.parallel_for(std::ssize(x), [&](std::int64_t token, int) {
      chosen[token] =
          choose_positions(*indexer, pass.cache, pass.rows[token], index_queries[token]);
    });
  }
  Vectors mixed(x.size(), std::vector<float>(block.query.weight->rows()));
  pass.pool.parallel_for(std::ssize(x) * block.heads, [&](std::int64_t task, int) {
    const std::int64_t token = task / block.heads;
    const int head = static_cast<int>(task % block.heads);
    const HostRow& row = pass.rows[token];
    const std::vector<int> visible =
        block.indexer ? chosen[token]
                      : positions_from(first_visible(block, row.position), row.position + 1);
    attend_head(block, pass.cache, row, head, visible, head_of(block, queries[token], head),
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
