#include "backend/cpu/indexer.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace moerun::cpu {
namespace {

constexpr int kWaveTokens = 32;  // Those that have scores at once.
constexpr int kTaskPages = 64;

std::int64_t page_size_of(const Indexer& source) {
  return std::int64_t{round_up(kPageTokens / source.group_size, kPanelRows)} * source.head_size;
}

// Leaves the `budget` best of the groups, which are in rising order, in that order.
void keep_best(std::span<const float> scores, int budget, std::vector<int>& groups) {
  std::ranges::nth_element(groups, groups.begin() + budget, [&](int left, int right) {
    return scores[left] > scores[right] || (scores[left] == scores[right] && left < right);
  });
  groups.resize(budget);
  groups.shrink_to_fit();
  std::ranges::sort(groups);
}

}  // namespace

PackedIndexer::PackedIndexer(const Indexer& source, const Loading& loading)
    : rule_(source),
      first_pair_(loading.ropes.first_pair_of(source.rope)),
      page_groups_(kPageTokens / source.group_size),
      page_size_(page_size_of(source)),
      keys_(loading.arena.allocate<std::uint16_t>(page_size_ * loading.capacity.pages)),
      history_(source.head_size, source.group_size - 1, loading.capacity, loading.arena) {
  rule_.query = rule_.key = {};
}

OperationNeed PackedIndexer::need(const Indexer& source, const Capacity& capacity) {
  const std::int64_t wave = std::min(kWaveTokens, capacity.step_tokens);
  return {{0, wave * (capacity.context / source.group_size)},
          page_size_of(source) * capacity.pages * bytes_of(FloatType::bf16) +
              SlotHistory::bytes(source.head_size, source.group_size - 1, capacity)};
}

std::vector<Choice> PackedIndexer::choose(const Pass& pass, const Residual& projected,
                                          float* floats) {
  const Machine& machine = pass.machine;
  prepare(pass, projected);
  std::vector<Choice> choices(pass.places.size());
  for (int start = 0; start < projected.rows; start += kWaveTokens) {
    const auto wave = pass.places.subspan(start, std::min(kWaveTokens, projected.rows - start));
    const int most = whole_groups(std::ranges::max(wave, {}, &TokenPlace::position));
    const auto scores_of = [&](std::int64_t token) {
      return std::span(floats + token * most, whole_groups(wave[token]));
    };
    // The tokens of a task's pages are neighbours, to share them.
    const int task_groups = kTaskPages * page_groups_;
    const int parts = most > rule_.budget ? ceil_div(most, task_groups) : 0;
    machine.pool.parallel_for(parts * std::ssize(wave), [&](std::int64_t task, int) {
      const std::int64_t token = task % std::ssize(wave);
      const int first = static_cast<int>(task / std::ssize(wave)) * task_groups;
      const int whole = whole_groups(wave[token]);
      if (whole > rule_.budget && first < whole) {
        score(machine.kernels, wave[token], projected.row(start + token), first,
              scores_of(token).subspan(first, std::min(task_groups, whole - first)));
      }
    });
    machine.pool.parallel_for(std::ssize(wave), [&](std::int64_t token, int) {
      const int whole = whole_groups(wave[token]);
      Choice& choice = choices[start + token];
      choice = {rule_.group_size, rule_.visible(wave[token].position), std::vector<int>(whole)};
      std::iota(choice.groups.begin(), choice.groups.end(), 0);
      if (whole > rule_.budget) {
        keep_best(scores_of(token), rule_.budget, choice.groups);
      }
      choice.groups.push_back(whole);
    });
  }
  return choices;
}

void PackedIndexer::prepare(const Pass& pass, const Residual& projected) {
  const int size = rule_.head_size;
  const StepRows keys{projected.values + rule_.heads * size, projected.hidden_size};
  const std::vector<Sequence> sequences = sequences_of(pass.places);
  pass.machine.for_ranges(projected.rows, [&](std::int64_t first, std::int64_t last) {
    for (int row = static_cast<int>(first); row < last; ++row) {
      const TokenPlace& place = pass.places[row];
      for (int head = 0; head < rule_.heads; ++head) {
        float* const query = projected.row(row) + head * size;
        normalize(rule_.query_norm, query, query);
        turn(place.turns + 2 * first_pair_, size, 1, query);
      }
      if ((place.position + 1) % rule_.group_size == 0) {
        const Sequence& own =
            std::ranges::upper_bound(sequences, row, {}, &Sequence::first_row)[-1];
        store_key(place, keys, own, row - own.first_row);
      }
    }
  });
  for (const Sequence& sequence : sequences) {
    history_.remember(keys, sequence, 0, size);
  }
}

void PackedIndexer::store_key(const TokenPlace& place, const StepRows& keys,
                              const Sequence& sequence, int token) {
  const int size = rule_.head_size;
  std::vector<float> key(size);
  const Destination mean{key.data(), 0, 1 / static_cast<float>(rule_.group_size), true};
  for (int back = 0; back < rule_.group_size; ++back) {
    mean.write(0, 0, {history_.input(keys, sequence, token - back), key.size()});
  }
  normalize(rule_.key_norm, key.data(), key.data());
  const int group = place.position / rule_.group_size;
  std::vector<float> turns(size);
  write_turns(*rule_.rope, group * rule_.group_size, turns.data());
  turn(turns.data(), size, 1, key.data());
  std::uint16_t* const out = page(place, group);
  for (int element = 0; element < size; ++element) {
    out[cache_offset(group % page_groups_, element, size)] = to_bf16(key[element]);
  }
}

void PackedIndexer::score(const Kernels& kernels, const TokenPlace& place, const float* queries,
                          int first, std::span<float> scores) const {
  const int size = rule_.head_size;
  std::vector<const float*> heads(rule_.heads);
  for (int head = 0; head < rule_.heads; ++head) {
    heads[head] = queries + head * size;
  }
  std::vector<float> products(heads.size() * kPanelRows);
  const int panel_groups = std::min(page_groups_, kPanelRows);
  for (int done = 0; done < std::ssize(scores); done += panel_groups) {
    const int group = first + done;
    std::ranges::fill(products, 0.0F);
    kernels.multiply_floats(
        {cache_panel(page(place, group) + cache_offset(group % page_groups_, 0, size)),
         KeyValueCache::kFormat, 0, size, heads, products.data()});
    // std::max turns a NaN into a zero here, so that scores can be sorted.
    std::array<float, kPanelRows> sums{};
    for (std::size_t index = 0; index < products.size(); index += kPanelRows) {
      for (int row = 0; row < kPanelRows; ++row) {
        sums[row] += std::max(0.0F, products[index + row]);
      }
    }
    std::copy_n(sums.begin(), std::min<std::int64_t>(panel_groups, std::ssize(scores) - done),
                &scores[done]);
  }
}

}  // namespace moerun::cpu
