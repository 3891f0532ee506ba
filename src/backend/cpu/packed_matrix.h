#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "backend/cpu/arena.h"
#include "base/thread_pool.h"
#include "checkpoint/matrix.h"

namespace moerun::cpu {

// A stack of matrices in the panels of kernels.h: the same bytes in another order, with each
// expert's rows padded to a whole panel.
class PackedMatrix final : public Matrix {
 public:
  PackedMatrix(const Matrix& source, Arena& arena, ThreadPool& pool);

  // The panel that holds this row.
  [[nodiscard]] const std::uint8_t* panel(int expert, int row) const {
    return panels_ + panel_offset(expert, row);
  }

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override;

 private:
  [[nodiscard]] std::int64_t panel_offset(int expert, int row) const;

  std::int64_t panel_bytes_;
  std::uint8_t* panels_;
};

struct PackedLinear {
  PackedLinear(const Linear& source, Arena& arena, ThreadPool& pool)
      : weight(std::make_shared<PackedMatrix>(*source.weight, arena, pool)), bias(source.bias) {}

  std::shared_ptr<const PackedMatrix> weight;
  std::vector<float> bias;  // [experts, rows], or empty.
};

}  // namespace moerun::cpu
