#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "backend/cpu/arena.h"
#include "backend/cpu/kernels.h"
#include "base/thread_pool.h"
#include "checkpoint/matrix.h"

namespace moerun::cpu {

// A stack of matrices in the panels of kernels.h: the same bytes in another order, with each
// expert's rows padded to a whole panel.
class PackedMatrix final : public Matrix {
 public:
  // `second` has the same shape, and is read with this matrix. If it has the same format too, room
  // is left after each panel for one of its own.
  PackedMatrix(const Matrix& source, Arena& arena, ThreadPool& pool,
               const Matrix* second = nullptr);

  // That second matrix.
  PackedMatrix(const Matrix& source, const PackedMatrix& first, Arena& arena, ThreadPool& pool);

  // The panel that holds this row.
  [[nodiscard]] Panel panel(int expert, int row) const {
    return panel_at(places_ * (std::int64_t{expert} * expert_panels_ + row / kPanelRows));
  }

  // From this row on, padded like the panels. Only if the format has them.
  [[nodiscard]] float* row_scales(int expert, int row) const {
    return row_scales_ + std::int64_t{expert} * expert_panels_ * kPanelRows + row;
  }

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override;

 private:
  PackedMatrix(const Matrix& source, int places, Arena& arena);

  [[nodiscard]] Panel panel_at(std::int64_t place) const {
    return {first_.start + place * strand_bytes_, first_.stride, first_.step,
            first_.scales + place * scale_bytes_};
  }

  [[nodiscard]] Panel allocate_panels(Arena& arena) const;
  void pack(const Matrix& source, ThreadPool& pool);

  int places_;  // From one of its panels to the next.
  int expert_panels_;
  std::int64_t strand_bytes_;  // Of one panel.
  std::int64_t scale_bytes_;   // Likewise, with the biases and headers.
  Panel first_;
  float* row_scales_ = nullptr;
};

struct PackedLinear {
  // `placement` is the rest of the arguments of a PackedMatrix.
  template <class... Placement>
  explicit PackedLinear(const Linear& source, Placement&&... placement)
      : weight(
            std::make_shared<PackedMatrix>(*source.weight, std::forward<Placement>(placement)...)),
        bias(source.bias) {}

  std::shared_ptr<const PackedMatrix> weight;
  std::vector<float> bias;  // [experts, rows], or empty.
};

}  // namespace moerun::cpu
