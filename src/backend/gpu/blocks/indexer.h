#pragma once

#include "backend/gpu/blocks/operation.h"
#include "backend/gpu/kernels/attention/indexer.h"

namespace moerun::gpu {

// The part of sparse attention that chooses.
class DeviceIndexer {
 public:
  // The last two of the attention's projections are the indexer's.
  DeviceIndexer(const Indexer& source, const Projections& inputs, Placer& placer);

  // Caches the step's keys, and chooses for its sparse rows if it has any.
  ChosenGroups run(Pass& pass, const float* projected, bool has_sparse_rows) const;

 private:
  IndexBlock block_;  // Without the memory of a step.
  int query_column_;
  int key_column_;
};

}  // namespace moerun::gpu
