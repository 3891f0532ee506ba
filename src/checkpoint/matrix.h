// The one interface through which backends read weights.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "checkpoint/format.h"
#include "checkpoint/synthetic_values.h"

namespace moerun {

struct MatrixShape {
  int experts = 1;  // Matrices in the stack; 1 for a dense one.
  int rows = 0;     // Outputs.
  int columns = 0;  // Inputs.
};

// A stack of weight matrices, served by a file, a quantizer or a random generator. Making one reads
// no weights. Its methods may be called from many threads at once.
class Matrix {
 public:
  Matrix(std::string name, MatrixShape shape, Format format)
      : name_(std::move(name)), shape_(shape), format_(format) {}
  virtual ~Matrix() = default;
  Matrix(const Matrix&) = delete;
  Matrix& operator=(const Matrix&) = delete;

  [[nodiscard]] const std::string& name() const { return name_; }
  [[nodiscard]] int experts() const { return shape_.experts; }
  [[nodiscard]] int rows() const { return shape_.rows; }
  [[nodiscard]] int columns() const { return shape_.columns; }
  [[nodiscard]] const Format& format() const { return format_; }
  [[nodiscard]] std::int64_t expert_bytes() const { return rows() * format_.row_bytes(columns()); }
  [[nodiscard]] std::int64_t bytes() const { return experts() * expert_bytes(); }

  // Copies `count` rows of one expert, packed in format().
  virtual void read_rows(int expert, int first_row, int count, const RowBuffers& out) const = 0;

  // The exact values of whole rows from `first_row` on, as many as `out` holds.
  void read_values(int expert, int first_row, std::span<float> out) const;

  // Set for random weights, which a GPU makes itself instead of reading them.
  [[nodiscard]] virtual std::optional<SyntheticRecipe> recipe() const { return std::nullopt; }

 protected:
  // How many rows to convert at a time, so that they stay in a core's cache.
  [[nodiscard]] int rows_per_batch() const { return ceil_div(1 << 15, columns()); }

 private:
  std::string name_;
  MatrixShape shape_;
  Format format_;
};

using MatrixPtr = std::shared_ptr<const Matrix>;

struct Linear {
  MatrixPtr weight;
  std::vector<float> bias;  // [experts, rows], or empty.
};

// Random weights; see synthetic_values.h. A row's codes must fill whole eight-byte words.
MatrixPtr synthetic_matrix(std::string name, MatrixShape shape, Format format,
                           SyntheticRecipe recipe);

}  // namespace moerun
