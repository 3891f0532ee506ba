// Small readers of a stored array's rows, which are put together to serve a maker's layout in one
// of our formats. All may be called from many threads at once.
#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include "checkpoint/matrix.h"
#include "checkpoint/stored_bytes.h"
#include "checkpoint/transposed_array.h"

namespace moerun {

struct RowReader {
  std::int64_t row_bytes = 0;
  std::function<void(std::int64_t first_row, int count, std::uint8_t* out)> read{};
};

RowReader plain_rows(StoredBytes array, std::int64_t row_bytes);

// `array` is [columns, rows].
RowReader transposed_rows(StoredBytes array, int element_bytes, std::int64_t rows,
                          std::int64_t columns, TransposedArray::Part part);

// Every row is that one float.
RowReader constant_rows(float value);

// Each byte plus `amount`, modulo 256.
RowReader with_added(RowReader bytes, int amount);

// Floats of that type, or else E8M0 powers of two, as f32.
RowReader as_f32(RowReader floats, std::optional<FloatType> type);

// Where the rows that share a word lie in it.
enum class RowOrder : std::uint8_t { low_first, awq };

// A row of `words` holds 32 / bits rows of codes. These come out with `out_bits` each: 4 or 8.
RowReader unpacked_rows(RowReader words, int bits, RowOrder order, int out_bits);

// How many of a matrix's rows and columns share one stored value.
struct BlockShape {
  std::int64_t rows = 1;
  std::int64_t columns = 0;
};

// From a value for each block to one for each row and `group` columns, which lie within a block.
RowReader spread_blocks(RowReader values, int value_bytes, BlockShape block, int group,
                        int columns);

// The arrays of a format. Those that it lacks stay empty.
struct RowParts {
  RowReader codes;
  RowReader scales{};
  RowReader biases{};
  RowReader row_scales{};
};

// One matrix, of the readers' rows from `first_row` on.
MatrixPtr matrix_of_parts(std::string name, MatrixShape shape, Format format, RowParts parts,
                          int first_row = 0);

}  // namespace moerun
