#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

#include "backend/cpu/kernels.h"

namespace moerun::cpu {
namespace {

enum class Direction : std::uint8_t { pack, unpack };

// Exchanges the bits of `mask` with those `distance` above them.
constexpr std::uint32_t swap_bits(std::uint32_t word, std::uint32_t mask, int distance) {
  const std::uint32_t difference = (word ^ (word >> distance)) & mask;
  return word ^ difference ^ (difference << distance);
}

// Between the stored order of a word's 4-bit codes, 01234567, and a panel's, 04152637.
template <Direction kDirection>
void reorder_nibbles(std::span<std::uint8_t> codes) {
  for (std::size_t offset = 0; offset < codes.size() / 4 * 4; offset += 4) {
    std::uint32_t word = 0;
    std::memcpy(&word, &codes[offset], 4);
    word = kDirection == Direction::pack ? swap_bits(swap_bits(word, 0xff00, 8), 0xf000f0, 4)
                                         : swap_bits(swap_bits(word, 0xf000f0, 4), 0xff00, 8);
    std::memcpy(&codes[offset], &word, 4);
  }
}

// Between a block's stream of codes and its words of fields, as kernels.h lays them out.
template <Direction kDirection, int kBits>
void reorder_fields(std::span<std::uint8_t> codes) {
  constexpr int kBytes = kBlockColumns * kBits / 8;
  constexpr int kLow = low_bits(kBits);
  for (; !codes.empty(); codes = codes.subspan(kBytes)) {
    std::array<std::uint8_t, kBytes + 1> from{};  // A field is read as two bytes.
    std::array<std::uint8_t, kBytes + 1> to{};
    std::copy_n(codes.begin(), kBytes, from.begin());
    const auto move = [&](int column, int first_bit, int width) {
      const int quad_bit = column / 4 * width;
      const int in_words = (first_bit + quad_bit / 8) * 32 + column % 4 * 8 + quad_bit % 8;
      const int in_stream = column * kBits + first_bit;
      const int source = kDirection == Direction::pack ? in_stream : in_words;
      const int target = kDirection == Direction::pack ? in_words : in_stream;
      const int pair = from[source / 8] | from[source / 8 + 1] << 8;
      const int field = (pair >> source % 8 & ((1 << width) - 1)) << target % 8;
      to[target / 8] |= field & 0xff;
      to[target / 8 + 1] |= field >> 8;
    };
#pragma GCC unroll 32
    for (int column = 0; column < kBlockColumns; ++column) {
      move(column, 0, kLow);
      if constexpr (kBits > kLow) {
        move(column, kLow, kBits - kLow);
      }
    }
    std::copy_n(to.begin(), kBytes, codes.begin());
  }
}

template <Direction kDirection>
void reorder_codes(int bits, std::span<std::uint8_t> codes) {
  switch (bits) {
    case 2:
      return reorder_fields<kDirection, 2>(codes);
    case 3:
      return reorder_fields<kDirection, 3>(codes);
    case 4:
      return reorder_nibbles<kDirection>(codes);
    case 5:
      return reorder_fields<kDirection, 5>(codes);
    case 6:
      return reorder_fields<kDirection, 6>(codes);
    default:
      return;  // Bytes are in order.
  }
}

// Copies `count` items of kBytes between a dense array and one row's places in a panel.
template <Direction kDirection, int kBytes>
void copy_items(std::uint8_t* dense, std::uint8_t* places, std::int64_t count,
                std::int64_t stride) {
  for (std::int64_t item = 0; item < count; ++item) {
    if constexpr (kDirection == Direction::pack) {
      std::memcpy(places + item * stride, dense + item * kBytes, kBytes);
    } else {
      std::memcpy(dense + item * kBytes, places + item * stride, kBytes);
    }
  }
}

template <Direction kDirection>
void copy_floats(FloatType type, std::uint8_t* dense, std::uint8_t* panel, int row,
                 std::int64_t count, std::int64_t stride) {
  std::uint8_t* const places = panel + panel_slot(type, row) * bytes_of(type);
  if (type == FloatType::f32) {
    copy_items<kDirection, 4>(dense, places, count, stride);
  } else {
    copy_items<kDirection, 2>(dense, places, count, stride);
  }
}

// Copies one row between its stored form and its place, `row`, in a panel.
template <Direction kDirection>
void copy_row(const Format& format, int columns, const RowBuffers& dense, std::uint8_t* panel,
              int row) {
  if (format.encoding == Encoding::floats) {
    copy_floats<kDirection>(format.type, dense.codes, panel, row, columns,
                            kPanelRows * bytes_of(format.type));
    return;
  }
  // A run is a group, or the two groups of an nvfp4 block.
  const int groups = columns / format.group;
  const int run = std::max(format.group, kBlockColumns);
  const int run_groups = run / format.group;
  const std::int64_t run_stride = kPanelRows * format.row_bytes(run);
  if (format.has_byte_scales()) {
    for (int group = 0; group < groups; ++group) {
      const std::int64_t place =
          run_groups == 1 ? group * run_stride : group / 2 * run_stride + group % 2 * kPanelRows;
      copy_items<kDirection, 1>(dense.scales + group, panel + place + row, 1, 0);
    }
  } else {
    copy_floats<kDirection>(format.type, dense.scales, panel, row, groups, run_stride);
    copy_floats<kDirection>(format.type, dense.biases, panel + kPanelRows * format.scale_bytes(run),
                            row, groups, run_stride);
  }

  const std::span codes(dense.codes, format.code_bytes(columns));
  if (kDirection == Direction::pack) {
    reorder_codes<kDirection>(format.bits, codes);
  }
  const std::int64_t run_codes = format.code_bytes(run);
  std::uint8_t* words = panel + run_stride - kPanelRows * run_codes + row * 4;
  for (std::int64_t first = 0; first < std::ssize(codes); first += run_codes, words += run_stride) {
    copy_items<kDirection, 4>(&codes[first], words,
                              std::min(run_codes, std::ssize(codes) - first) / 4, kPanelRows * 4);
  }
  if (kDirection == Direction::unpack) {
    reorder_codes<kDirection>(format.bits, codes);
  }
}

// Codes fill whole blocks.
int padded_columns(const Matrix& matrix) {
  return round_up(matrix.columns(), matrix.format().group > 0 ? kBlockColumns : 1);
}

RowBuffers row_of(const RowBuffers& rows, const Matrix& matrix, int row) {
  const std::int64_t before = std::int64_t{row} * matrix.columns();
  return {rows.codes + matrix.format().code_bytes(before),
          rows.scales + matrix.format().scale_bytes(before),
          rows.biases + matrix.format().bias_bytes(before)};
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& source, Arena& arena, ThreadPool& pool)
    : Matrix(source.name(), {source.experts(), source.rows(), source.columns()}, source.format()),
      panel_bytes_(kPanelRows * format().row_bytes(padded_columns(source))),
      panels_(arena.allocate<std::uint8_t>(panel_offset(experts(), 0))) {
  // A task reads enough to make a call to the source cheap, and little enough to stay in cache.
  const int task_rows =
      kPanelRows * static_cast<int>(ceil_div<std::int64_t>(1 << 17, panel_bytes_));
  const int expert_tasks = ceil_div(rows(), task_rows);
  const std::int64_t task_values = std::int64_t{std::min(task_rows, rows())} * columns();
  std::vector<std::vector<std::uint8_t>> buffers(pool.size());
  pool.parallel_for(std::int64_t{experts()} * expert_tasks, [&](std::int64_t task, int thread) {
    buffers[thread].resize(format().row_bytes(task_values));
    std::uint8_t* const scales = buffers[thread].data() + format().code_bytes(task_values);
    const RowBuffers stored{buffers[thread].data(), scales,
                            scales + format().scale_bytes(task_values)};
    const int expert = static_cast<int>(task / expert_tasks);
    const int first_row = static_cast<int>(task % expert_tasks) * task_rows;
    const int count = std::min(task_rows, rows() - first_row);
    source.read_rows(expert, first_row, count, stored);
    for (int row = 0; row < count; ++row) {
      copy_row<Direction::pack>(format(), columns(), row_of(stored, *this, row),
                                panels_ + panel_offset(expert, first_row + row), row % kPanelRows);
    }
  });
}

void PackedMatrix::read_rows(int expert, int first_row, int count, const RowBuffers& out) const {
  for (int row = first_row; row < first_row + count; ++row) {
    copy_row<Direction::unpack>(format(), columns(), row_of(out, *this, row - first_row),
                                panels_ + panel_offset(expert, row), row % kPanelRows);
  }
}

std::int64_t PackedMatrix::panel_offset(int expert, int row) const {
  return (std::int64_t{expert} * ceil_div(rows(), kPanelRows) + row / kPanelRows) * panel_bytes_;
}

}  // namespace moerun::cpu
