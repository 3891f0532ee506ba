// What the reference gives a block to run with.
#pragma once

#include <functional>
#include <memory>
#include <span>

#include "backend/host_backend.h"
#include "backend/reference/arithmetic.h"
#include "model/facts.h"

namespace moerun::reference {

// What one operation keeps of all sequences. Its memory is never cleared as a whole, so the system
// commits only the pages that get written.
class Cache {
 public:
  Cache(const CacheNeed& need, const Capacity& capacity);
  static std::int64_t floats(const CacheNeed& need, const Capacity& capacity);

  // The CacheNeed::position_values of a position of the row's sequence.
  [[nodiscard]] std::span<float> at(const HostRow& row, int position) const;

  // The state of each row's sequence, which is cleared at position 0. A sequence's tokens come in
  // order, and update it in turn.
  [[nodiscard]] std::vector<std::span<float>> states(std::span<const HostRow> rows) const;

  // Whatever the type, it holds floats: attention rounds them as the type would.
  [[nodiscard]] CacheType type() const { return type_; }

  void copy_slot(int from, int to) const;
  void copy_page(int from, int to) const;

 private:
  LayerCache layout_;
  CacheType type_;
  std::size_t position_values_;
  std::size_t state_floats_;
  std::unique_ptr<float[]> positions_;
  std::unique_ptr<float[]> states_;
};

struct Pass {
  ThreadPool& pool;
  std::span<const HostRow> rows;
  const Cache& cache;
  const Vectors& stream;  // Before the branch's norm.
  std::function<void(std::span<const int> experts)> record_routing;
};

// The block's result for the normed rows. The file of each kind of block specializes it.
template <class Source>
Vectors run(const Source& block, const Pass& pass, const Vectors& x);

}  // namespace moerun::reference
