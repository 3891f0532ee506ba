#include "checkpoint/stored_matrix.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <utility>

namespace moerun {
namespace {

class StoredMatrix final : public Matrix {
 public:
  StoredMatrix(std::string name, MatrixShape shape, Format format, std::vector<StoredRows> arrays,
               RowSelection selection)
      : Matrix(std::move(name), shape, format), arrays_(std::move(arrays)), selection_(selection) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    const bool stacked = arrays_.size() == 1;
    const StoredRows& stored = arrays_[stacked ? 0 : expert];
    const auto copy = [&](const StoredBytes& from, std::int64_t row_bytes, std::uint8_t* to) {
      selection_.read(from, row_bytes, stacked ? expert : 0, first_row, count, to);
    };
    copy(stored.codes, format().code_bytes(columns()), out.codes);
    copy(stored.scales, format().scale_bytes(columns()), out.scales);
    copy(stored.biases, format().bias_bytes(columns()), out.biases);
  }

 private:
  std::vector<StoredRows> arrays_;
  RowSelection selection_;
};

// Some consecutive stored rows of a transposed expert, as the file has them: [columns, rows].
// Callers ask for a few rows at a time, and each column takes a read of its own.
struct Band {
  static constexpr std::int64_t kRows = 512;

  std::uint64_t matrix = 0;
  int expert = 0;
  std::int64_t first = 0;
  std::int64_t rows = 0;
  std::vector<std::uint8_t> bytes;
};

thread_local Band last_band;
std::atomic<std::uint64_t> transposed_matrices = 0;

template <int kBytes>
class TransposedMatrix final : public Matrix {
 public:
  TransposedMatrix(std::string name, MatrixShape shape, FloatType type, StoredBytes floats,
                   RowSelection selection)
      : Matrix(std::move(name), shape, Format::floats(type)),
        floats_(std::move(floats)),
        selection_(selection) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    for (int done = 0; done < count;) {
      const std::int64_t first = selection_.index(0, first_row + done);
      const Band& band = band_with(expert, first);
      const auto held = ceil_div<std::int64_t>(band.first + band.rows - first, selection_.step);
      const int now = static_cast<int>(std::min<std::int64_t>(held, count - done));
      transpose(band, first, now, out.codes + std::int64_t{done} * columns() * kBytes);
      done += now;
    }
  }

 private:
  [[nodiscard]] const Band& band_with(int expert, std::int64_t stored_row) const {
    Band& band = last_band;
    const std::int64_t first = stored_row / Band::kRows * Band::kRows;
    if (band.matrix == number_ && band.expert == expert && band.first == first) {
      return band;
    }
    const std::int64_t all_rows = selection_.stored_rows;
    const std::int64_t rows = std::min(Band::kRows, all_rows - first);
    band = {0, expert, first, rows, std::move(band.bytes)};
    band.bytes.resize(columns() * rows * kBytes);
    const std::int64_t run = rows == all_rows ? columns() : 1;  // Columns that lie together.
    for (std::int64_t column = 0; column < columns(); column += run) {
      const std::int64_t start = (std::int64_t{expert} * columns() + column) * all_rows + first;
      floats_.read(start * kBytes, run * rows * kBytes, &band.bytes[column * rows * kBytes]);
    }
    band.matrix = number_;
    return band;
  }

  void transpose(const Band& band, std::int64_t first, int count, std::uint8_t* out) const {
    // A few columns at a time, so that the next row finds their cache lines loaded.
    constexpr std::int64_t kColumns = 32;
    const std::int64_t width = columns();
    const std::int64_t pitch = band.rows * kBytes;
    for (std::int64_t start = 0; start < width; start += kColumns) {
      for (std::int64_t row = 0; row < count; ++row) {
        const std::uint8_t* const from =
            &band.bytes[(first - band.first + row * selection_.step) * kBytes];
        std::uint8_t* const to = out + row * width * kBytes;
        for (std::int64_t column = start; column < std::min(start + kColumns, width); ++column) {
          std::memcpy(to + column * kBytes, from + column * pitch, kBytes);
        }
      }
    }
  }

  StoredBytes floats_;
  RowSelection selection_;
  std::uint64_t number_ = ++transposed_matrices;  // Unlike an address, it is never used again.
};

}  // namespace

void RowSelection::read(const StoredBytes& array, std::int64_t row_bytes, int expert, int first_row,
                        int count, std::uint8_t* out) const {
  const std::int64_t start = index(expert, first_row) * row_bytes;
  if (step == 1 || count * row_bytes == 0) {
    array.read(start, count * row_bytes, out);
    return;
  }
  const std::string span = array.text(start, ((count - 1) * std::int64_t{step} + 1) * row_bytes);
  for (std::int64_t row = 0; row < count; ++row) {
    std::memcpy(out + row * row_bytes, &span[row * step * row_bytes], row_bytes);
  }
}

MatrixPtr stored_matrix(std::string name, MatrixShape shape, Format format,
                        std::vector<StoredRows> arrays, RowSelection selection) {
  return std::make_shared<StoredMatrix>(std::move(name), shape, format, std::move(arrays),
                                        selection);
}

MatrixPtr transposed_matrix(std::string name, MatrixShape shape, FloatType type, StoredBytes floats,
                            RowSelection selection) {
  if (type == FloatType::f32) {
    return std::make_shared<TransposedMatrix<4>>(std::move(name), shape, type, std::move(floats),
                                                 selection);
  }
  return std::make_shared<TransposedMatrix<2>>(std::move(name), shape, type, std::move(floats),
                                               selection);
}

MatrixPtr matrix_of_floats(std::string name, MatrixShape shape, FloatType type,
                           const void* floats) {
  const std::size_t size =
      std::int64_t{shape.experts} * shape.rows * shape.columns * bytes_of(type);
  const StoredRows rows{StoredBytes::of_memory({static_cast<const char*>(floats), size})};
  return stored_matrix(std::move(name), shape, Format::floats(type), {rows}, {shape.rows});
}

}  // namespace moerun
