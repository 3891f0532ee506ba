#pragma once

#include "backend/gpu/kernels/formats/packed_matrix.h"

namespace moerun::gpu {

// A lane's two rows within one tile, as a checkpoint stores them. Outside the stored matrix every
// part reads as zero.
struct TileSource {
  Format format;
  RowBuffers rows[2];
  int first_column;
  int columns;

  // Floats are given as the bits of a bf16.
  __device__ __attribute__((noinline)) std::uint32_t code(int row, int column) const {
    if (!holds(row, column)) {
      return 0;
    }
    if (format.encoding == Encoding::floats) {
      return to_bf16(read_float(format.type, rows[row].codes, first_column + column));
    }
    const int bit = (first_column + column) * format.bits;
    const std::uint8_t* codes = rows[row].codes;
    const int window = codes[bit / 8] | codes[(bit + format.bits - 1) / 8] << 8;
    return window >> (bit % 8) & ((1 << format.bits) - 1);
  }

  __device__ float scale(int row, int column) const {
    return holds(row, column) ? read_float(format.type, rows[row].scales, group(column)) : 0;
  }
  __device__ float bias(int row, int column) const {
    if (format.encoding != Encoding::affine) {
      return -scale(row, column) * static_cast<float>(zero(row, column));
    }
    return holds(row, column) ? read_float(format.type, rows[row].biases, group(column)) : 0;
  }
  __device__ std::uint32_t zero(int row, int column) const {
    return format.encoding == Encoding::centred ? 1 << (format.bits - 1) : bias_byte(row, column);
  }

  // The stored bits themselves. `index` counts the bytes of the column's group, or of its header.
  __device__ std::uint32_t code_byte(int row, int index) const {
    return holds(row, 0) ? rows[row].codes[format.code_bytes(first_column) + index] : 0;
  }
  __device__ std::uint32_t scale_byte(int row, int column, int index = 0) const {
    const std::int64_t first = format.scale_bytes(group(column) * format.group);
    return holds(row, column) ? rows[row].scales[first + index] : 0;
  }
  __device__ std::uint32_t bias_byte(int row, int column, int index = 0) const {
    const std::int64_t first = format.bias_bytes(group(column) * format.group);
    return holds(row, column) ? rows[row].biases[first + index] : 0;
  }
  __device__ std::uint32_t header_byte(int row, int index) const {
    return holds(row, 0) ? rows[row].headers[format.header_bytes(first_column) + index] : 0;
  }

 private:
  __device__ bool holds(int row, int column) const {
    return rows[row].codes != nullptr && first_column + column < columns;
  }
  __device__ int group(int column) const { return (first_column + column) / format.group; }
};

}  // namespace moerun::gpu
