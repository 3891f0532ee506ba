#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/transposed_array.h"

namespace moerun {
namespace {

class StoredMatrix final : public Matrix {
 public:
  StoredMatrix(std::string name, MatrixShape shape, Format format, StoredRows arrays,
               RowSelection selection)
      : Matrix(std::move(name), shape, format), arrays_(std::move(arrays)), selection_(selection) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const std::int64_t first = selection_.index(expert, first_row);
    copy(arrays_.codes, format().code_bytes(columns()), first, count, out.codes);
    copy(arrays_.scales, format().scale_bytes(columns()), first, count, out.scales);
    copy(arrays_.biases, format().bias_bytes(columns()), first, count, out.biases);
  }

 private:
  void copy(const StoredBytes& array, std::int64_t row_bytes, std::int64_t first, int count,
            std::uint8_t* out) const {
    const std::int64_t step = selection_.step;
    if (step == 1 || count * row_bytes == 0) {
      array.read(first * row_bytes, count * row_bytes, out);
      return;
    }
    const std::string span = array.text(first * row_bytes, ((count - 1) * step + 1) * row_bytes);
    for (std::int64_t row = 0; row < count; ++row) {
      std::memcpy(out + row * row_bytes, &span[row * step * row_bytes], row_bytes);
    }
  }

  StoredRows arrays_;
  RowSelection selection_;
};

class TransposedMatrix final : public Matrix {
 public:
  TransposedMatrix(std::string name, MatrixShape shape, FloatType type, StoredBytes floats,
                   RowSelection selection)
      : Matrix(std::move(name), shape, Format::floats(type)),
        floats_(std::move(floats), bytes_of(type), selection.stored_rows, shape.columns),
        selection_(selection) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    floats_.read(expert, selection_.index(0, first_row), selection_.step, count, out.codes);
  }

 private:
  TransposedArray floats_;
  RowSelection selection_;
};

class StackMatrix final : public Matrix {
 public:
  StackMatrix(std::string name, std::vector<MatrixPtr> experts)
      : Matrix(std::move(name),
               {static_cast<int>(experts.size()), experts[0]->rows(), experts[0]->columns()},
               experts[0]->format()),
        experts_(std::move(experts)) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    experts_[expert]->read_rows(0, first_row, count, out);
  }

 private:
  std::vector<MatrixPtr> experts_;
};

class JoinedMatrix final : public Matrix {
 public:
  JoinedMatrix(std::string name, std::vector<MatrixPtr> parts, std::vector<int> ends)
      : Matrix(std::move(name), {1, ends.back(), parts[0]->columns()}, parts[0]->format()),
        parts_(std::move(parts)),
        ends_(std::move(ends)) {}

  void read_rows(int /*expert*/, int first_row, int count, const RowBuffers& out) const override {
    for (int done = 0; done < count;) {
      const int row = first_row + done;
      const auto end = std::ranges::upper_bound(ends_, row);
      const Matrix& part = *parts_[end - ends_.begin()];
      const int now = std::min(count - done, *end - row);
      part.read_rows(0, part.rows() - (*end - row), now, format().skip_rows(out, done, columns()));
      done += now;
    }
  }

 private:
  std::vector<MatrixPtr> parts_;
  std::vector<int> ends_;  // The row after each part.
};

}  // namespace

MatrixPtr stored_matrix(std::string name, MatrixShape shape, Format format, StoredRows arrays,
                        RowSelection selection) {
  return std::make_shared<StoredMatrix>(std::move(name), shape, format, std::move(arrays),
                                        selection);
}

MatrixPtr transposed_matrix(std::string name, MatrixShape shape, FloatType type, StoredBytes floats,
                            RowSelection selection) {
  return std::make_shared<TransposedMatrix>(std::move(name), shape, type, std::move(floats),
                                            selection);
}

MatrixPtr joined_rows(std::string name, std::vector<MatrixPtr> parts) {
  std::vector<int> ends;
  ends.reserve(parts.size());
  for (const MatrixPtr& part : parts) {
    ends.push_back((ends.empty() ? 0 : ends.back()) + part->rows());
  }
  return std::make_shared<JoinedMatrix>(std::move(name), std::move(parts), std::move(ends));
}

MatrixPtr stack_of(std::string name, std::vector<MatrixPtr> experts) {
  return std::make_shared<StackMatrix>(std::move(name), std::move(experts));
}

MatrixPtr matrix_of_floats(std::string name, MatrixShape shape, FloatType type,
                           const void* floats) {
  const std::size_t size =
      std::int64_t{shape.experts} * shape.rows * shape.columns * bytes_of(type);
  const StoredRows rows{StoredBytes::of_memory({static_cast<const char*>(floats), size})};
  return stored_matrix(std::move(name), shape, Format::floats(type), rows, {shape.rows});
}

}  // namespace moerun
