// Chooses the positions that sparse attention sees.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "backend/cpu/history.h"

namespace moerun::cpu {

class PackedIndexer {
 public:
  PackedIndexer(const Indexer& source, const Loading& loading);
  static OperationNeed need(const Indexer& source, const Capacity& capacity);

  // `projected` has a row for each token, which starts with the results of the indexer's query and
  // key. `floats` is the scratch that `need` asks for.
  std::vector<Choice> choose(const Pass& pass, const Residual& projected, float* floats);

  void copy_slot(int from, int to) { history_.copy_slot(from, to); }
  void copy_page(int from, int to) {
    std::copy_n(keys_ + from * page_size_, page_size_, keys_ + to * page_size_);
  }

 private:
  [[nodiscard]] int whole_groups(const TokenPlace& place) const {
    return (place.position + 1) / rule_.group_size;
  }

  [[nodiscard]] std::uint16_t* page(const TokenPlace& place, int group) const {
    return keys_ + place.view.pages[group / page_groups_] * page_size_;
  }

  // Norms and turns the queries, and caches the key of each group that the step makes whole.
  void prepare(const Pass& pass, const Residual& projected);
  void store_key(const TokenPlace& place, const StepRows& keys, const Sequence& sequence,
                 int token);

  // For the groups from `first`, which starts a page.
  void score(const Kernels& kernels, const TokenPlace& place, const float* queries, int first,
             std::span<float> scores) const;

  Indexer rule_;  // Without its matrices.
  int first_pair_;
  int page_groups_;
  std::int64_t page_size_;  // In elements: a bf16 matrix in panels, with a row for each group.
  std::uint16_t* keys_;
  SlotHistory history_;
};

}  // namespace moerun::cpu
