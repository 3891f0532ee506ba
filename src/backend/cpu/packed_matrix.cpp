#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <span>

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

// Items that are evenly spaced.
struct Spaced {
  std::uint8_t* first;
  std::int64_t stride;
};

// Copies `count` items of kBytes between a stored row and its places in a panel.
template <Direction kDirection, int kBytes>
void copy_items(Spaced stored, Spaced places, std::int64_t count) {
  const Spaced from = kDirection == Direction::pack ? stored : places;
  const Spaced to = kDirection == Direction::pack ? places : stored;
  for (std::int64_t item = 0; item < count; ++item) {
    std::memcpy(to.first + item * to.stride, from.first + item * from.stride, kBytes);
  }
}

template <Direction kDirection>
void copy_items(int bytes, Spaced stored, Spaced places, std::int64_t count) {
  if (bytes == 1) {
    copy_items<kDirection, 1>(stored, places, count);
  } else if (bytes == 2) {
    copy_items<kDirection, 2>(stored, places, count);
  } else {
    copy_items<kDirection, 4>(stored, places, count);
  }
}

// What a format deals out to its strands in turn: its values, or words of codes.
struct Items {
  int strands;
  int bytes;

  explicit Items(const Format& format)
      : strands(takes_floats(format) ? kFloatStrands : format.bits),
        bytes(takes_floats(format) ? format.bits / 8 : 4) {}
};

template <Direction kDirection>
void copy_scales(const Format& format, int groups, const RowBuffers& dense, const Panel& panel,
                 int row) {
  if (format.has_byte_scales()) {
    copy_items<kDirection, 1>({dense.scales, 1}, {panel.scales + row, kPanelRows}, groups);
    return;
  }
  const int bytes = bytes_of(format.type);
  std::uint8_t* const scales = panel.scales + panel_slot(format.type, row) * bytes;
  const int stride = 2 * kPanelRows * bytes;
  copy_items<kDirection>(bytes, {dense.scales, bytes}, {scales, stride}, groups);
  copy_items<kDirection>(bytes, {dense.biases, bytes}, {scales + stride / 2, stride}, groups);
}

// The kernels read E4M3's NaN as a number, so its group gets the scale that is not one either.
void mark_mxfp8_nans(int groups, const RowBuffers& dense) {
  constexpr int kGroup = Format::mxfp8().group;
  const auto is_nan = [](std::uint8_t code) { return (code & 0x7f) == 0x7f; };
  for (int group = 0; group < groups; ++group) {
    if (std::ranges::count_if(std::span(dense.codes + group * kGroup, kGroup), is_nan) > 0) {
      dense.scales[group] = 0xff;
    }
  }
}

// Copies one row between its stored form, which packing spoils, and its place in a panel.
template <Direction kDirection>
void copy_row(const Format& format, int columns, const RowBuffers& dense, const Panel& panel,
              int row) {
  const bool is_plain = format.encoding == Encoding::floats;
  if (kDirection == Direction::pack && format.encoding == Encoding::mxfp8) {
    mark_mxfp8_nans(columns / format.group, dense);
  }
  if (!is_plain) {
    copy_scales<kDirection>(format, columns / format.group, dense, panel, row);
  }
  const std::span codes(dense.codes, format.code_bytes(columns));
  if (kDirection == Direction::pack) {
    reorder_codes<kDirection>(format.bits, codes);
  }
  const auto [strands, bytes] = Items(format);
  std::uint8_t* const places =
      panel.start + (is_plain ? panel_slot(format.type, row) : row) * bytes;
  for (int strand = 0; strand < strands; ++strand) {
    copy_items<kDirection>(bytes, {dense.codes + strand * bytes, strands * bytes},
                           {places + strand * panel.stride, panel.step},
                           ceil_div<std::int64_t>(std::ssize(codes) / bytes - strand, strands));
  }
  if (kDirection == Direction::unpack) {
    reorder_codes<kDirection>(format.bits, codes);
  }
}

RowBuffers row_of(const RowBuffers& rows, const Matrix& matrix, int row) {
  const std::int64_t before = std::int64_t{row} * matrix.columns();
  return {rows.codes + matrix.format().code_bytes(before),
          rows.scales + matrix.format().scale_bytes(before),
          rows.biases + matrix.format().bias_bytes(before)};
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& source, int places)
    : Matrix(source.name(), {source.experts(), source.rows(), source.columns()}, source.format()),
      places_(places),
      expert_panels_(ceil_div(rows(), kPanelRows)) {
  const int padded = round_up(columns(), format().group > 0 ? kBlockColumns : kFloatStrands);
  const std::int64_t codes = format().code_bytes(padded);
  strand_bytes_ = kPanelRows * codes / Items(format()).strands;
  scale_bytes_ = kPanelRows * (format().group > 0 ? format().row_bytes(padded) - codes : 0);
}

PackedMatrix::PackedMatrix(const Matrix& source, Arena& arena, ThreadPool& pool, bool paired)
    : PackedMatrix(source, paired ? 2 : 1) {
  constexpr int kSkew = 512;  // Keeps the strands out of each other's sets of a cache.
  const std::int64_t panels = std::int64_t{places_} * experts() * expert_panels_;
  const auto [strands, bytes] = Items(format());
  first_.stride = panels * strand_bytes_ + kSkew;
  first_.step = kPanelRows * bytes;
  first_.start = arena.allocate<std::uint8_t>(strands * first_.stride + panels * scale_bytes_);
  first_.scales = first_.start + strands * first_.stride;
  pack(source, pool);
}

PackedMatrix::PackedMatrix(const Matrix& source, const PackedMatrix& first, ThreadPool& pool)
    : PackedMatrix(source, first.places_) {
  first_ = first.panel_at(1);
  pack(source, pool);
}

void PackedMatrix::pack(const Matrix& source, ThreadPool& pool) {
  // A task reads enough to make a call to the source cheap, and little enough to stay in cache.
  const int task_rows = round_up(
      static_cast<int>(ceil_div<std::int64_t>(1 << 17, format().row_bytes(columns()))), kPanelRows);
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
                                panel(expert, first_row + row), row % kPanelRows);
    }
  });
}

void PackedMatrix::read_rows(int expert, int first_row, int count, const RowBuffers& out) const {
  for (int row = first_row; row < first_row + count; ++row) {
    copy_row<Direction::unpack>(format(), columns(), row_of(out, *this, row - first_row),
                                panel(expert, row), row % kPanelRows);
  }
}

}  // namespace moerun::cpu
