#include "checkpoint/row_readers.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>
#include <vector>

namespace moerun {
namespace {

using Buffer = std::unique_ptr<std::uint8_t[]>;

Buffer read_new(const RowReader& reader, std::int64_t first_row, std::int64_t count) {
  auto bytes = std::make_unique_for_overwrite<std::uint8_t[]>(count * reader.row_bytes);
  reader.read(first_row, static_cast<int>(count), bytes.get());
  return bytes;
}

// Calls `write` for each row, with the stored row that it shares with `sharing` - 1 others, its
// place among those, and where its bytes go.
template <class Write>
RowReader from_shared_rows(RowReader stored, std::int64_t sharing, std::int64_t row_bytes,
                           Write write) {
  return {row_bytes,
          [=, stored = std::move(stored)](std::int64_t first, int count, std::uint8_t* out) {
            const std::int64_t start = first / sharing;
            const Buffer bytes = read_new(stored, start, ceil_div(first + count, sharing) - start);
            for (std::int64_t row = first; row < first + count; ++row) {
              write(&bytes[(row / sharing - start) * stored.row_bytes], row % sharing,
                    out + (row - first) * row_bytes);
            }
          }};
}

template <int kOutBits>
void extract_codes(const std::uint8_t* __restrict words, std::int64_t count, int shift,
                   std::uint32_t mask, std::uint8_t* __restrict out) {
  constexpr int kCodes = 8 / kOutBits;
  for (std::int64_t i = 0; i < count / kCodes; ++i) {
    std::uint32_t byte = 0;
    for (int code = 0; code < kCodes; ++code) {
      std::uint32_t word = 0;
      std::memcpy(&word, words + (i * kCodes + code) * sizeof word, sizeof word);
      byte |= (word >> shift & mask) << (code * kOutBits);
    }
    out[i] = static_cast<std::uint8_t>(byte);
  }
}

class PartsMatrix final : public Matrix {
 public:
  PartsMatrix(std::string name, MatrixShape shape, Format format, RowParts parts, int first_row)
      : Matrix(std::move(name), shape, format), parts_(std::move(parts)), first_row_(first_row) {}

  void read_rows(int /*expert*/, int first_row, int count, const RowBuffers& out) const override {
    for (const auto& [part, to] : {std::pair(&parts_.codes, out.codes),
                                   {&parts_.scales, out.scales},
                                   {&parts_.biases, out.biases},
                                   {&parts_.row_scales, out.row_scales}}) {
      if (part->read) {
        part->read(first_row_ + first_row, count, to);
      }
    }
  }

 private:
  RowParts parts_;
  int first_row_;
};

}  // namespace

RowReader plain_rows(StoredBytes array, std::int64_t row_bytes) {
  return {row_bytes,
          [array = std::move(array), row_bytes](std::int64_t first, int count, std::uint8_t* out) {
            array.read(first * row_bytes, count * row_bytes, out);
          }};
}

RowReader transposed_rows(StoredBytes array, int element_bytes, std::int64_t rows,
                          std::int64_t columns, TransposedArray::Part part) {
  const TransposedArray stored(std::move(array), element_bytes, rows, columns, part);
  return {columns * element_bytes, [stored](std::int64_t first, int count, std::uint8_t* out) {
            stored.read(0, first, 1, count, out);
          }};
}

RowReader constant_rows(float value) {
  return {sizeof value, [value](std::int64_t /*first*/, int count, std::uint8_t* out) {
            for (int row = 0; row < count; ++row) {
              std::memcpy(out + row * sizeof value, &value, sizeof value);
            }
          }};
}

RowReader with_added(RowReader bytes, int amount) {
  const std::int64_t row_bytes = bytes.row_bytes;
  return {row_bytes,
          [=, bytes = std::move(bytes)](std::int64_t first, int count, std::uint8_t* out) {
            bytes.read(first, count, out);
            std::transform(out, out + count * row_bytes, out,
                           [amount](std::uint8_t byte) { return byte + amount; });
          }};
}

RowReader as_f32(RowReader floats, std::optional<FloatType> type) {
  const std::int64_t count = floats.row_bytes / (type ? bytes_of(*type) : 1);
  const auto write = [=](const std::uint8_t* row, std::int64_t /*place*/, std::uint8_t* out) {
    for (std::int64_t i = 0; i < count; ++i) {
      const float value = type ? read_float(*type, row, i) : std::ldexp(1.0F, row[i] - 127);
      std::memcpy(out + i * sizeof value, &value, sizeof value);
    }
  };
  return from_shared_rows(std::move(floats), 1, count * bytes_of(FloatType::f32), write);
}

RowReader unpacked_rows(RowReader words, int bits, RowOrder order, int out_bits) {
  const std::int64_t count = words.row_bytes / 4;
  const auto write = [=](const std::uint8_t* row, std::int64_t place, std::uint8_t* out) {
    // AWQ has the even rows in the low half of a word, and the odd ones in the high half.
    const auto field = order == RowOrder::awq ? place / 2 + place % 2 * 16 / bits : place;
    (out_bits == 4 ? extract_codes<4> : extract_codes<8>)(row, count,
                                                          static_cast<int>(field * bits),
                                                          (1U << bits) - 1, out);
  };
  return from_shared_rows(std::move(words), 32 / bits, count * out_bits / 8, write);
}

RowReader spread_blocks(RowReader values, int value_bytes, BlockShape block, int group,
                        int columns) {
  if (block.rows == 1 && block.columns == group) {
    return values;
  }
  const std::int64_t groups = columns / group;
  const auto write = [=](const std::uint8_t* row, std::int64_t /*place*/, std::uint8_t* out) {
    for (std::int64_t i = 0; i < groups; ++i) {
      std::memcpy(out + i * value_bytes, row + i * group / block.columns * value_bytes,
                  value_bytes);
    }
  };
  return from_shared_rows(std::move(values), block.rows, groups * value_bytes, write);
}

MatrixPtr matrix_of_parts(std::string name, MatrixShape shape, Format format, RowParts parts,
                          int first_row) {
  return std::make_shared<PartsMatrix>(std::move(name), shape, format, std::move(parts), first_row);
}

}  // namespace moerun
