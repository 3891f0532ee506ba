#include "cli/compare_logits.h"

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <filesystem>
#include <vector>

#include "base/fail.h"
#include "checkpoint/stored_matrix.h"
#include "cli/console.h"

namespace moerun::cli {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";

// After the magic string come a version, the header's length, and a Python dictionary.
MatrixPtr open_logits(const std::string& file) {
  const StoredBytes bytes = StoredBytes::of_file(file);
  const std::string head = bytes.head(1024);
  const auto says = [&](std::string_view text) { return head.find(text) < head.find('}'); };
  const std::size_t shape_at = head.find("'shape': (");
  const std::size_t end = head.find('\n', shape_at);
  int rows = 0;
  int columns = 0;
  char close = 0;
  if (end == head.npos || !(says("'<f4'") || says("'<f2'")) || !says("'fortran_order': False") ||
      // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): nine digits fit an int.
      std::sscanf(&head[shape_at], "'shape': (%9d, %9d%c", &rows, &columns, &close) != 3 ||
      close != ')' || rows < 1 || columns < 1) {
    fail("{} must be a NumPy array of [positions, vocabulary], in float32 or float16 and C order",
         file);
  }
  const Format format = Format::floats(says("'<f4'") ? FloatType::f32 : FloatType::f16);
  const auto start = static_cast<std::int64_t>(end + 1);
  if (bytes.size() - start != rows * format.row_bytes(columns)) {
    fail("{} does not hold the {} x {} values of its header. Write it again", file, rows, columns);
  }
  return stored_matrix(file, {1, rows, columns}, format, {bytes.part(start, bytes.size() - start)},
                       {rows});
}

struct Prediction {
  std::vector<float> logits;
  double log_sum = 0;  // Of their exponentials.
  std::int64_t best = 0;
};

Prediction read_row(const Matrix& file, int row) {
  Prediction prediction{std::vector<float>(file.columns())};
  file.read_values(0, row, prediction.logits);
  prediction.best = std::ranges::max_element(prediction.logits) - prediction.logits.begin();
  const float largest = prediction.logits[prediction.best];
  double sum = 0;
  for (const float logit : prediction.logits) {
    sum += std::exp(logit - largest);
  }
  prediction.log_sum = largest + std::log(sum);
  if (!std::isfinite(prediction.log_sum)) {
    fail("{}: the logits of row {} are not finite", file.name(), row);
  }
  return prediction;
}

double divergence(const Prediction& trusted, const Prediction& other) {
  double sum = 0;
  for (std::size_t token = 0; token < trusted.logits.size(); ++token) {
    const double log_p = trusted.logits[token] - trusted.log_sum;
    if (std::isfinite(log_p)) {
      sum += std::exp(log_p) * (log_p - (other.logits[token] - other.log_sum));
    }
  }
  return std::max(sum, 0.0);
}

}  // namespace

bool is_npy_file(const std::string& file) {
  std::error_code ignored;
  return std::filesystem::is_regular_file(file, ignored) &&
         StoredBytes::of_file(file).head(kMagic.size()) == kMagic;
}

void compare_logits(const std::string& first_file, const std::string& second_file) {
  const MatrixPtr first = open_logits(first_file);
  const MatrixPtr second = open_logits(second_file);
  if (first->rows() != second->rows() || first->columns() != second->columns()) {
    fail("{} has {} x {} logits, but {} has {} x {}", first_file, first->rows(), first->columns(),
         second_file, second->rows(), second->columns());
  }
  double sum = 0;
  double equal = 0;
  for (int row = 0; row < first->rows(); ++row) {
    const Prediction trusted = read_row(*first, row);
    const Prediction other = read_row(*second, row);
    sum += divergence(trusted, other);
    equal += trusted.best == other.best ? 1 : 0;
  }
  print(fmt::format("positions: {}\nkl: {:.6f}\nequal best tokens: {:.4f}\n", first->rows(),
                    sum / first->rows(), equal / first->rows()));
}

}  // namespace moerun::cli
