#include "checkpoint/stored_matrix.h"

#include <algorithm>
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
    const auto copy = [&](const std::uint8_t* from, std::int64_t row_bytes, std::uint8_t* to) {
      for (int row = 0; row < count && row_bytes > 0; ++row) {
        const std::int64_t index = selection_.index(stacked ? expert : 0, first_row + row);
        std::memcpy(to + row * row_bytes, from + index * row_bytes, row_bytes);
      }
    };
    copy(stored.codes.get(), format().code_bytes(columns()), out.codes);
    copy(stored.scales.get(), format().scale_bytes(columns()), out.scales);
    copy(stored.biases.get(), format().bias_bytes(columns()), out.biases);
  }

 private:
  std::vector<StoredRows> arrays_;
  RowSelection selection_;
};

template <int kBytes>
class TransposedMatrix final : public Matrix {
 public:
  TransposedMatrix(std::string name, MatrixShape shape, FloatType type,
                   std::shared_ptr<const std::uint8_t> floats, RowSelection selection)
      : Matrix(std::move(name), shape, Format::floats(type)),
        floats_(std::move(floats)),
        selection_(selection) {}

  void read_rows(int expert, int first_row, int count, const RowBuffers& out) const override {
    // A band of columns at a time, so that the next row finds their cache lines loaded.
    constexpr std::int64_t kBand = 64;
    const std::int64_t width = columns();
    const std::int64_t pitch = selection_.stored_rows * kBytes;
    const std::uint8_t* const stored = floats_.get() + expert * width * pitch;
    for (std::int64_t band = 0; band < width; band += kBand) {
      for (int row = 0; row < count; ++row) {
        const std::uint8_t* const from = stored + selection_.index(0, first_row + row) * kBytes;
        std::uint8_t* const to = out.codes + row * width * kBytes;
        for (std::int64_t column = band; column < std::min(band + kBand, width); ++column) {
          std::memcpy(to + column * kBytes, from + column * pitch, kBytes);
        }
      }
    }
  }

 private:
  std::shared_ptr<const std::uint8_t> floats_;
  RowSelection selection_;
};

}  // namespace

MatrixPtr stored_matrix(std::string name, MatrixShape shape, Format format,
                        std::vector<StoredRows> arrays, RowSelection selection) {
  return std::make_shared<StoredMatrix>(std::move(name), shape, format, std::move(arrays),
                                        selection);
}

MatrixPtr transposed_matrix(std::string name, MatrixShape shape, FloatType type,
                            std::shared_ptr<const std::uint8_t> floats, RowSelection selection) {
  if (type == FloatType::f32) {
    return std::make_shared<TransposedMatrix<4>>(std::move(name), shape, type, std::move(floats),
                                                 selection);
  }
  return std::make_shared<TransposedMatrix<2>>(std::move(name), shape, type, std::move(floats),
                                               selection);
}

}  // namespace moerun
