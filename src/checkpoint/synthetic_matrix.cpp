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
    const std::int64_t first = (std::int64_t{expert} * rows() + first_row) * columns();
    const std::int64_t values = std::int64_t{count} * columns();
    write_codes(recipe_, format(), first, values, out.codes);
    if (format().encoding != Encoding::floats) {
      write_groups(recipe_, format(), first, values, out);
    }
  }

  [[nodiscard]] std::optional<SyntheticRecipe> recipe() const override { return recipe_; }

 private:
  // These take copies, which the compiler knows that the stores cannot change.
  static void write_codes(SyntheticRecipe recipe, Format format, std::int64_t first,
                          std::int64_t values, std::uint8_t* codes) {
    const std::int64_t first_word = format.code_bytes(first) / 8;
    const std::int64_t words = format.code_bytes(values) / 8;
    for (std::int64_t i = 0; i < words; ++i) {
      const std::uint64_t word = synthetic_codes(recipe, format, first_word + i);
      std::memcpy(codes + 8 * i, &word, 8);
    }
  }

  static void write_groups(SyntheticRecipe recipe, Format format, std::int64_t first,
                           std::int64_t values, RowBuffers out) {
    const std::int64_t first_group = first / format.group;
    const std::int64_t groups = values / format.group;
    for (std::int64_t i = 0; i < groups; ++i) {
      const SyntheticGroup group = synthetic_group(recipe, format, first_group + i);
      if (format.has_byte_scales()) {
        out.scales[i] = static_cast<std::uint8_t>(group.scale);
      } else {
        std::memcpy(out.scales + 2 * i, &group.scale, 2);
        std::memcpy(out.biases + 2 * i, &group.bias, 2);
      }
    }
  }

  SyntheticRecipe recipe_;
};

}  // namespace

MatrixPtr synthetic_matrix(std::string name, MatrixShape shape, Format format,
                           SyntheticRecipe recipe) {
  if (format.type != FloatType::bf16 || !format.fits(shape.columns) ||
      shape.columns * std::int64_t{format.bits} % 64 != 0) {
    fail("cannot make {} of random weights: {} does not fit {} columns", name, format_name(format),
         shape.columns);
  }
  return std::make_shared<SyntheticMatrix>(std::move(name), shape, format, recipe);
}

}  // namespace moerun
