#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "model/description.h"

namespace moerun {

// The table's row for each head. `ids` are a token's and those before it, the latest first: one for
// each multiplier, or fewer at the start of a sequence.
inline std::vector<int> ngram_rows(const NgramHash& hash, std::span<const int> ids) {
  const auto term = [&](std::size_t back, int id) {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(hash.multipliers[back]) * id);
  };
  std::vector<std::int64_t> mixed{term(0, ids[0])};  // By length, less one.
  bool is_cut = false;
  for (std::size_t back = 1; back < hash.multipliers.size(); ++back) {
    is_cut = is_cut || back >= ids.size() || ids[back] == hash.separator;
    mixed.push_back(mixed.back() ^ term(back, is_cut ? hash.separator : ids[back]));
  }
  std::vector<int> rows;
  for (const NgramHash::Head& head : hash.heads) {
    const auto remainder = static_cast<int>(mixed[head.length - 1] % head.rows);
    rows.push_back(head.first_row + (remainder < 0 ? remainder + head.rows : remainder));
  }
  return rows;
}

}  // namespace moerun
