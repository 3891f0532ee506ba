#pragma once

#include <vector>

#include "model/description.h"

namespace moerun {

// The distinct RoPE tables of some blocks, one after another. A step computes all their angles
// once.
class RopeTables {
 public:
  // The table's first pair. A new table is added.
  int first_pair_of(const RopePtr& rope) {
    int first = 0;
    for (const RopePtr& known : tables_) {
      if (known == rope) {
        return first;
      }
      first += static_cast<int>(known->frequencies.size());
    }
    tables_.push_back(rope);
    pairs_ += static_cast<int>(rope->frequencies.size());
    return first;
  }

  [[nodiscard]] const std::vector<RopePtr>& tables() const { return tables_; }
  [[nodiscard]] int pairs() const { return pairs_; }

 private:
  std::vector<RopePtr> tables_;
  int pairs_ = 0;
};

}  // namespace moerun
