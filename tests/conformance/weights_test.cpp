// The matrices that the other tests count on.
#include "conformance/weights.h"

#include <gtest/gtest.h>

#include <cmath>
#include <numeric>

namespace moerun::conformance {
namespace {

constexpr MatrixShape kShape{1, 200, 512};

std::vector<float> values_of(const Matrix& matrix) {
  std::vector<float> values(matrix.rows() * matrix.columns());
  matrix.read_values(0, 0, values);
  return values;
}

TEST(Weights, SyntheticOnesHaveTheRecipesDeviationAndNoMean) {
  for (const Format& format : all_formats()) {
    for (const Format& variant : {format, format.with_row_scales()}) {
      const std::vector<float> values =
          values_of(*synthetic_matrix("m", kShape, variant, {5, 0.03F}));
      const double count = values.size();
      const double squares = std::inner_product(values.begin(), values.end(), values.begin(), 0.0);
      EXPECT_NEAR(std::reduce(values.begin(), values.end(), 0.0) / count, 0, 0.0005)
          << describe(variant);
      EXPECT_NEAR(std::sqrt(squares / count), 0.03, 0.002) << describe(variant);
    }
  }
}

TEST(Weights, SelectorsAreExact) {
  std::vector<float> expected(kShape.rows * kShape.columns);
  for (int row = 0; row < kShape.rows; ++row) {
    expected[row * kShape.columns + row + 150] = 1;
  }
  for (const Format& format : all_formats()) {
    EXPECT_TRUE(values_of(*selector_matrix(kShape, format_of_selectors(format), 150)) == expected)
        << describe(format);
  }
}

}  // namespace
}  // namespace moerun::conformance
