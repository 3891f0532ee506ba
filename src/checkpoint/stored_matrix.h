// Matrices whose bytes lie in mapped files.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "checkpoint/matrix.h"

namespace moerun {

// The three arrays of one stored matrix. Those that its format lacks are null.
struct StoredRows {
  std::shared_ptr<const std::uint8_t> codes;
  std::shared_ptr<const std::uint8_t> scales = nullptr;
  std::shared_ptr<const std::uint8_t> biases = nullptr;
};

// Which of an expert's stored rows belong to the matrix.
struct RowSelection {
  std::int64_t stored_rows = 0;
  int first = 0;
  int step = 1;

  // The place of a row in arrays that hold one expert after another.
  [[nodiscard]] std::int64_t index(int expert, int row) const {
    return expert * stored_rows + first + std::int64_t{row} * step;
  }
};

// `arrays` has one entry for each expert, or one that holds them all.
MatrixPtr stored_matrix(std::string name, MatrixShape shape, Format format,
                        std::vector<StoredRows> arrays, RowSelection selection);

// `floats` is [experts, columns, stored rows].
MatrixPtr transposed_matrix(std::string name, MatrixShape shape, FloatType type,
                            std::shared_ptr<const std::uint8_t> floats, RowSelection selection);

}  // namespace moerun
