// What the GPU backend asks of a block.
#pragma once

#include <memory>
#include <vector>

#include "backend/gpu/pass.h"
#include "backend/rope_tables.h"

namespace moerun::gpu {

// Memory of which each slot, or each page of the pool, has its own part.
struct CacheParts {
  std::uint8_t* start = nullptr;
  std::int64_t part_bytes = 0;
};

// Gives a stage's blocks their device memory, which starts as zeros.
class Placer : public WeightPlacer {
 public:
  Placer(const Capacity& planned, Arena& weights, Arena& cache, WeightSink* sink)
      : WeightPlacer(weights, sink), capacity(planned), cache_(cache) {}

  // So many values for each slot, which copy_slot copies.
  template <class T>
  T* for_each_slot(std::int64_t count) {
    return take_parts<T>(count, capacity.slots, slot_parts);
  }

  // Likewise for each page of the pool.
  template <class T>
  T* for_each_page(std::int64_t count) {
    return take_parts<T>(count, capacity.pages, page_parts);
  }

  // The index of the first of so many of StartStage::counters, which each step clears.
  int take_counters(int count) { return std::exchange(counters, counters + count); }

  const Capacity& capacity;
  RopeTables ropes;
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

  Arena& cache_;
};

// An operation with its weights and its cache.
class DeviceOperation {
 public:
  DeviceOperation() = default;
  virtual ~DeviceOperation() = default;
  DeviceOperation(const DeviceOperation&) = delete;
  DeviceOperation& operator=(const DeviceOperation&) = delete;

  // Returns its last product, which the pass launches together with the next norm.
  virtual Product run(Pass& pass) const = 0;
};

// The file of each kind of block specializes it. Throws an Error if the kernels cannot run it.
template <class Source>
std::unique_ptr<DeviceOperation> place(const Source& source, Placer& placer);

}  // namespace moerun::gpu
