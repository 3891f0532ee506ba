#include <cstring>
#include <utility>

#include "base/fail.h"
#include "checkpoint/matrix.h"

namespace moerun {
namespace {

class SyntheticMatrix final : public Matrix {
 public:
  SyntheticMatrix(std::string name, MatrixShape shape, Format format, SyntheticRecipe recipe)
      : Matrix(std::move(name), shape, format), recipe_(recipe) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const std::int64_t first = std::int64_t{expert} * rows() + first_row;
    for (int row = 0; row < count; ++row) {
      write_row(recipe_, format(), columns(), first + row, format().skip_rows(out, row, columns()));
    }
  }

  [[nodiscard]] std::optional<SyntheticRecipe> recipe() const override { return recipe_; }

 private:
  // It takes copies, which the compiler knows that the stores cannot change.
  static void write_row(SyntheticRecipe recipe, Format format, int columns, std::int64_t row,
                        RowBuffers out) {
    const std::int64_t words = format.code_bytes(columns) / 8;
    for (std::int64_t i = 0; i < words; ++i) {
      const std::uint64_t word = synthetic_codes(recipe, format, row * words + i);
      std::memcpy(out.codes + 8 * i, &word, 8);
    }
    write_synthetic_factors(recipe, format, columns, row, out);
  }

  SyntheticRecipe recipe_;
};

}  // namespace

MatrixPtr synthetic_matrix(std::string name, MatrixShape shape, Format format,
                           SyntheticRecipe recipe) {
  if (!format.fits(shape.columns) || shape.columns * std::int64_t{format.bits} % 64 != 0) {
    fail("cannot make {} of random weights: {} does not fit {} columns", name, format_name(format),
         shape.columns);
  }
  return std::make_shared<SyntheticMatrix>(std::move(name), shape, format, recipe);
}

}  // namespace moerun
