// Matrices whose bytes lie in files.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "checkpoint/matrix.h"
#include "checkpoint/stored_bytes.h"

namespace moerun {

// The three arrays of one stored matrix. Those that its format lacks are empty.
struct StoredRows {
  StoredBytes codes;
  StoredBytes scales{};
  StoredBytes biases{};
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

// `arrays` hold one expert after another.
MatrixPtr stored_matrix(std::string name, MatrixShape shape, Format format, StoredRows arrays,
                        RowSelection selection);

// `floats` is [experts, columns, stored rows].
MatrixPtr transposed_matrix(std::string name, MatrixShape shape, FloatType type, StoredBytes floats,
                            RowSelection selection);

// Single matrices of one shape and format, as experts.
MatrixPtr stack_of(std::string name, std::vector<MatrixPtr> experts);

// Single matrices of one width and format, one below another.
MatrixPtr joined_rows(std::string name, std::vector<MatrixPtr> parts);

// One matrix, of floats that are in memory.
MatrixPtr matrix_of_floats(std::string name, MatrixShape shape, FloatType type, const void* floats);

}  // namespace moerun
