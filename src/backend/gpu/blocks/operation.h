// What the GPU backend asks of a block.
#pragma once

#include <memory>
#include <vector>

#include "backend/gpu/expert_caches.h"
#include "backend/gpu/kernels/common/row_history.h"
#include "backend/rope_tables.h"

namespace moerun::gpu {

class DeviceOperation;

// Gives a stage's blocks their device memory, which starts as zeros.
class Placer : public WeightPlacer {
 public:
  Placer(const Capacity& planned, Arena& weights, Arena& cache, WeightSink* sink,
         const StagePlan& plan, ExpertCaches& caches)
      : WeightPlacer(weights, sink),
        capacity(planned),
        expert_caches(caches),
        plan_(plan),
        cache_(cache) {}

  // So many values for each slot, which copy_slot copies.
  template <class T>
  T* for_each_slot(std::int64_t count) {
    return take_parts<T>(count, capacity.slots, slot_parts);
  }

  // Likewise, for a kernel that looks so many positions back, in steps that may take drafts back.
  template <class T>
  RowHistory<T> history(int span, int width) {
    const int rows = round_up(span + kMaxDrafts, 4);  // Slots are copied 16 bytes at a time.
    return {for_each_slot<T>(std::int64_t{rows} * width), rows, width};
  }

  // Likewise for each page of the pool.
  template <class T>
  T* for_each_page(std::int64_t count) {
    return take_parts<T>(count, capacity.pages, page_parts);
  }

  // The index of the first of so many of StartStage::counters, which each step clears.
  int take_counters(int count) { return std::exchange(counters, counters + count); }

  // Blocks of one kind share a step's pieces.
  int attention_index(const AttentionKind& kind) {
    if (std::ranges::count(attention_kinds, kind) == 0) {
      attention_kinds.push_back(kind);
    }
    return static_cast<int>(std::ranges::find(attention_kinds, kind) - attention_kinds.begin());
  }

  // For the next block of routed experts: its berths, or nothing if it is whole on the card.
  std::optional<int> next_berths() {
    return routed_blocks_++ < plan_.whole_layers ? std::nullopt : plan_.berths;
  }

  const Capacity& capacity;
  ExpertCaches& expert_caches;
  RopeTables ropes;
  std::vector<AttentionKind> attention_kinds;
  std::vector<CacheParts> slot_parts;
  std::vector<CacheParts> page_parts;
  int counters = 0;

 private:
  template <class T>
  T* take_parts(std::int64_t count, int parts, std::vector<CacheParts>& list) {
    T* const start = cache_.take<T>(count * parts);
    list.push_back({reinterpret_cast<std::uint8_t*>(start), count * std::int64_t{sizeof(T)}});
    return start;
  }

  StagePlan plan_;
  int routed_blocks_ = 0;
  Arena& cache_;
};

// An operation with its weights and its cache.
class DeviceOperation {
 public:
  DeviceOperation() = default;
  virtual ~DeviceOperation() = default;
  DeviceOperation(const DeviceOperation&) = delete;
  DeviceOperation& operator=(const DeviceOperation&) = delete;

  // Returns its last product, which the pass launches together with the next norm. One that
  // adds to several streams itself returns a product of no tokens.
  virtual Product run(Pass& pass) const = 0;

  // In place of `run`, for a pass whose result nothing reads. Only a draft head's block is asked.
  virtual void fill_cache(Pass& /*pass*/) const {}

  // Comes after that product.
  virtual void finish(Pass& /*pass*/) const {}
};

// The file of each kind of block specializes it. Throws an Error if the kernels cannot run it.
template <class Source>
std::unique_ptr<DeviceOperation> place(const Source& source, Placer& placer);

}  // namespace moerun::gpu
