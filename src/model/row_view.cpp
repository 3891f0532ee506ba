#include "model/row_view.h"

#include <algorithm>
#include <numeric>

namespace moerun {
namespace {

class RowView final : public Matrix {
 public:
  RowView(const MatrixPtr& source, MatrixShape shape, std::span<const int> rows)
      : Matrix(source->name(), shape, source->format()),
        source_(source),
        rows_(rows.begin(), rows.end()) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    RowBuffers next = out;
    for (const int row : std::span(rows_).subspan(first_row, count)) {
      source_->read_rows(expert, row, 1, next);
      next = format().skip_rows(next, 1, columns());
    }
  }

 private:
  MatrixPtr source_;
  std::vector<int> rows_;
};

}  // namespace

Linear select_rows(const Linear& source, std::span<const int> rows) {
  const Matrix& matrix = *source.weight;
  if (std::ssize(rows) == matrix.rows() && std::ranges::is_sorted(rows)) {
    return source;
  }
  const MatrixShape shape{1, static_cast<int>(rows.size()), matrix.columns()};
  Linear result;
  if (std::optional<SyntheticRecipe> recipe = matrix.recipe()) {
    recipe->seed = random_bits(recipe->seed, rows.front());
    result.weight = synthetic_matrix(matrix.name(), shape, matrix.format(), *recipe);
  } else {
    result.weight = std::make_shared<RowView>(source.weight, shape, rows);
  }
  if (!source.bias.empty()) {
    result.bias = select_values(source.bias, rows);
  }
  return result;
}

Linear half_of_rows(const Linear& source, bool second) {
  const int half = source.weight->rows() / 2;
  std::vector<int> rows(half);
  std::iota(rows.begin(), rows.end(), second ? half : 0);
  return select_rows(source, rows);
}

std::vector<float> select_values(std::span<const float> source, std::span<const int> indices) {
  std::vector<float> values(indices.size());
  std::ranges::transform(indices, values.begin(), [&](int index) { return source[index]; });
  return values;
}

}  // namespace moerun
