#include "checkpoint/transposed_array.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <utility>
#include <vector>

#include "base/numeric.h"

namespace moerun {
namespace {

constexpr std::int64_t kBandBytes = 4 << 20;

std::atomic<std::uint64_t> arrays_made = 0;

// Element (row, column) is at `from` + row * row_pitch + column * column_pitch.
template <int kBytes>
void transpose(const std::uint8_t* from, std::int64_t row_pitch, std::int64_t column_pitch,
               std::int64_t rows, std::int64_t columns, std::uint8_t* out) {
  // A few columns at a time, so that the next row finds their cache lines loaded.
  constexpr std::int64_t kColumns = 16;
  for (std::int64_t start = 0; start < columns; start += kColumns) {
    for (std::int64_t row = 0; row < rows; ++row) {
      for (std::int64_t column = start; column < std::min(start + kColumns, columns); ++column) {
        std::memcpy(out + (row * columns + column) * kBytes,
                    from + row * row_pitch + column * column_pitch, kBytes);
      }
    }
  }
}

}  // namespace

struct TransposedArray::Band {
  std::uint64_t array = 0;
  int expert = 0;
  std::int64_t first = 0;
  std::int64_t rows = 0;
  std::vector<std::uint8_t> bytes;  // [columns, rows]
};

TransposedArray::TransposedArray(StoredBytes elements, int element_bytes, std::int64_t rows,
                                 std::int64_t columns, Part part)
    : elements_(std::move(elements)),
      element_bytes_(element_bytes),
      rows_(rows),
      columns_(columns),
      part_(part),
      number_(++arrays_made) {}

void TransposedArray::read(int expert, std::int64_t first_row, int step, int count,
                           std::uint8_t* out) const {
  for (std::int64_t done = 0; done < count;) {
    const std::int64_t row = first_row + done * step;
    const Band& band = band_with(expert, row);
    const std::int64_t now =
        std::min(ceil_div<std::int64_t>(band.first + band.rows - row, step), count - done);
    (element_bytes_ == 2 ? transpose<2>
                         : transpose<4>)(&band.bytes[(row - band.first) * element_bytes_],
                                         step * element_bytes_, band.rows * element_bytes_, now,
                                         columns_, out + done * columns_ * element_bytes_);
    done += now;
  }
}

const TransposedArray::Band& TransposedArray::band_with(int expert, std::int64_t row) const {
  thread_local std::array<Band, 3> bands;
  Band& band = bands.at(static_cast<int>(part_));
  const std::int64_t most_rows = ceil_div(kBandBytes, columns_ * element_bytes_);
  const std::int64_t first = row / most_rows * most_rows;
  if (band.array == number_ && band.expert == expert && band.first == first) {
    return band;
  }
  band = {0, expert, first, std::min(most_rows, rows_ - first), std::move(band.bytes)};
  const std::int64_t column_bytes = band.rows * element_bytes_;
  band.bytes.resize(columns_ * column_bytes);
  const std::int64_t run = band.rows == rows_ ? columns_ : 1;  // Columns that lie together.
  for (std::int64_t column = 0; column < columns_; column += run) {
    elements_.read(((expert * columns_ + column) * rows_ + first) * element_bytes_,
                   run * column_bytes, &band.bytes[column * column_bytes]);
  }
  band.array = number_;
  return band;
}

}  // namespace moerun
