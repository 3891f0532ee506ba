#include "backend/cpu/packed_matrix.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <optional>
#include <span>

#include "base/fail.h"
#include "base/load_progress.h"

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

// Between eight codes in a stream and the same, one to a byte. Each step parts or joins halves.
template <Direction kDirection, int kBits>
constexpr std::uint64_t spread(std::uint64_t codes) {
#pragma GCC unroll 3
  for (int step = 0; step < 3; ++step) {
    const int half = kDirection == Direction::pack ? 4 >> step : 1 << step;  // In codes.
    const std::uint64_t each_pair = ~0ULL / (~0ULL >> (64 - 16 * half));
    const std::uint64_t low = each_pair * ((1ULL << (half * kBits)) - 1);
    codes = kDirection == Direction::pack
                ? (codes & low) | (codes >> (half * kBits) & low) << (half * 8)
                : (codes & low) | (codes >> (half * 8) & low) << (half * kBits);
  }
  return codes;
}

// Moves one field of each code between a block's octets, which have a code in each byte, and the
// words that kernels.h describes. Its first bit is also its first word.
template <Direction kDirection, int kFirstBit, int kWidth>
void move_fields(std::uint64_t* octets, std::uint32_t* words) {
  constexpr std::uint32_t kMask = 0x01010101U * ((1U << kWidth) - 1);
#pragma GCC unroll 8
  for (int quad = 0; quad < kBlockColumns / 4; ++quad) {
    const int word = kFirstBit + quad * kWidth / 8;
    const int in_word = quad * kWidth % 8;
    const int in_octet = quad % 2 * 32 + kFirstBit;
    if constexpr (kDirection == Direction::pack) {
      words[word] |= (octets[quad / 2] >> in_octet & kMask) << in_word;
    } else {
      octets[quad / 2] |= std::uint64_t{words[word] >> in_word & kMask} << in_octet;
    }
  }
}

// Between a block's stream of codes and its words of fields.
template <Direction kDirection, int kBits>
void reorder_fields(std::span<std::uint8_t> codes) {
  constexpr int kLow = low_bits(kBits);
  constexpr int kOctets = kBlockColumns / 8;
  for (; !codes.empty(); codes = codes.subspan(kOctets * kBits)) {
    std::uint64_t octets[kOctets]{};
    std::uint32_t words[kBits]{};
    if constexpr (kDirection == Direction::pack) {
      for (int octet = 0; octet < kOctets; ++octet) {
        for (int byte = 0; byte < kBits; ++byte) {
          octets[octet] |= std::uint64_t{codes[octet * kBits + byte]} << (8 * byte);
        }
        octets[octet] = spread<kDirection, kBits>(octets[octet]);
      }
    } else {
      std::memcpy(words, codes.data(), sizeof words);
    }
    move_fields<kDirection, 0, kLow>(octets, words);
    if constexpr (kBits > kLow) {
      move_fields<kDirection, kLow, kBits - kLow>(octets, words);
    }
    if constexpr (kDirection == Direction::pack) {
      std::memcpy(codes.data(), words, sizeof words);
    } else {
      for (int octet = 0; octet < kOctets; ++octet) {
        const std::uint64_t stream = spread<kDirection, kBits>(octets[octet]);
        std::memcpy(&codes[octet * kBits], &stream, kBits);
      }
    }
  }
}

// A group of a 3-bit grid stores the rows of both its blocks, and then the signs of both.
template <Direction kDirection>
void reorder_signs(std::span<std::uint8_t> codes) {
  for (; !codes.empty(); codes = codes.subspan(24)) {
    std::array<std::uint32_t, 3> words;
    std::memcpy(words.data(), &codes[8], sizeof words);
    words = kDirection == Direction::pack ? std::array{words[2], words[0], words[1]}
                                          : std::array{words[1], words[2], words[0]};
    std::memcpy(&codes[8], words.data(), sizeof words);
  }
}

template <Direction kDirection>
void reorder_codes(const Format& format, std::span<std::uint8_t> codes) {
  if (format.is_grid()) {
    return format.bits == 3 ? reorder_signs<kDirection>(codes) : void();
  }
  switch (format.bits) {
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

// Copies the values that each of `count` groups or spans has, of `bytes` in all. They are floats of
// a type, or else bytes. In a panel, each value of a row lies beside those of the other rows.
template <Direction kDirection>
void copy_factors(std::optional<FloatType> type, std::int64_t bytes, std::uint8_t* stored,
                  Spaced places, int row, int count) {
  const int size = type ? bytes_of(*type) : 1;
  const int slot = type ? panel_slot(*type, row) : row;
  for (int byte = 0; byte < bytes; byte += size) {
    copy_items<kDirection>(size, {stored + byte, bytes},
                           {places.first + byte * kPanelRows + slot * size, places.stride}, count);
  }
}

// A row without headers counts as one span.
template <Direction kDirection>
void copy_scales(const Format& format, int columns, const RowBuffers& dense, const Panel& panel,
                 int row) {
  const int span_columns = format.has_headers() ? kSpanColumns : columns;
  const int groups = span_columns / format.group;
  const std::int64_t header = format.header_bytes(span_columns);
  const std::int64_t scale = format.scale_bytes(format.group);
  const std::int64_t bias = format.bias_bytes(format.group);
  const std::int64_t group_stride = kPanelRows * (scale + bias);
  const std::int64_t span_stride = kPanelRows * header + groups * group_stride;
  const int spans = columns / span_columns;
  const bool has_floats = !format.has_headers() && !format.has_byte_scales();
  const auto scale_type = has_floats ? std::optional(format.type) : std::nullopt;
  const auto bias_type = format.encoding == Encoding::affine ? scale_type : std::nullopt;
  copy_factors<kDirection>(FloatType::f16, header, dense.headers, {panel.scales, span_stride}, row,
                           spans);
  for (int span = 0; span < spans; ++span) {
    std::uint8_t* const first = panel.scales + span * span_stride + kPanelRows * header;
    copy_factors<kDirection>(scale_type, scale, dense.scales + span * groups * scale,
                             {first, group_stride}, row, groups);
    copy_factors<kDirection>(bias_type, bias, dense.biases + span * groups * bias,
                             {first + kPanelRows * scale, group_stride}, row, groups);
  }
}

// The kernels read E4M3's NaN as a number, so its group gets a scale that is not one either.
void mark_e4m3_nans(const Format& format, int columns, const RowBuffers& dense) {
  const auto is_nan = [](std::uint8_t code) { return (code & 0x7f) == 0x7f; };
  const std::int64_t bytes = format.scale_bytes(format.group);
  for (int group = 0; group < columns / format.group; ++group) {
    const std::span codes(dense.codes + group * format.group, format.group);
    if (std::ranges::count_if(codes, is_nan) > 0) {
      std::fill_n(dense.scales + group * bytes, bytes, 0xff);
    }
  }
}

// Copies one row between its stored form, which packing spoils, and its place in a panel.
template <Direction kDirection>
void copy_row(const Format& format, int columns, const RowBuffers& dense, const Panel& panel,
              int row) {
  const bool is_plain = format.encoding == Encoding::floats;
  if (kDirection == Direction::pack && takes_floats(format) && !is_plain) {
    mark_e4m3_nans(format, columns, dense);
  }
  if (!is_plain) {
    copy_scales<kDirection>(format, columns, dense, panel, row);
  }
  const std::span codes(dense.codes, format.code_bytes(columns));
  if (kDirection == Direction::pack) {
    reorder_codes<kDirection>(format, codes);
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
    reorder_codes<kDirection>(format, codes);
  }
}

}  // namespace

PackedMatrix::PackedMatrix(const Matrix& source, int places, Arena& arena)
    : Matrix(source.name(), {source.experts(), source.rows(), source.columns()}, source.format()),
      places_(places),
      expert_panels_(ceil_div(rows(), kPanelRows)) {
  if (!has_kernel(format())) {
    fail("{} is {}, which the CPU has no kernel for", name(), format_name(format()));
  }
  const int padded = round_up(columns(), format().group > 0 ? kBlockColumns : kFloatStrands);
  const std::int64_t codes = format().code_bytes(padded);
  strand_bytes_ = kPanelRows * codes / Items(format()).strands;
  scale_bytes_ = kPanelRows * (format().with_row_scales(false).row_bytes(padded) - codes);
  if (format().has_row_scales) {
    row_scales_ = arena.allocate<float>(std::int64_t{experts()} * expert_panels_ * kPanelRows);
  }
}

PackedMatrix::PackedMatrix(const Matrix& source, Arena& arena, ThreadPool& pool,
                           const Matrix* second)
    : PackedMatrix(source, second != nullptr && second->format() == source.format() ? 2 : 1,
                   arena) {
  first_ = allocate_panels(arena);
  pack(source, pool);
}

PackedMatrix::PackedMatrix(const Matrix& source, const PackedMatrix& first, Arena& arena,
                           ThreadPool& pool)
    : PackedMatrix(source, first.places_, arena) {
  first_ = places_ == 2 ? first.panel_at(1) : allocate_panels(arena);
  pack(source, pool);
}

Panel PackedMatrix::allocate_panels(Arena& arena) const {
  constexpr int kSkew = 512;  // Keeps the strands out of each other's sets of a cache.
  const std::int64_t panels = std::int64_t{places_} * experts() * expert_panels_;
  const auto [strands, bytes] = Items(format());
  const std::int64_t stride = panels * strand_bytes_ + kSkew;
  auto* const start = arena.allocate<std::uint8_t>(strands * stride + panels * scale_bytes_);
  return {start, stride, kPanelRows * bytes, start + strands * stride};
}

void PackedMatrix::pack(const Matrix& source, ThreadPool& pool) {
  // A task reads enough to make a call to the source cheap, and little enough to stay in cache.
  const int task_rows = round_up(
      static_cast<int>(ceil_div<std::int64_t>(1 << 17, format().row_bytes(columns()))), kPanelRows);
  const int expert_tasks = ceil_div(rows(), task_rows);
  std::vector<std::vector<std::uint8_t>> buffers(pool.size());
  pool.parallel_for(std::int64_t{experts()} * expert_tasks, [&](std::int64_t task, int thread) {
    const int expert = static_cast<int>(task / expert_tasks);
    const int first_row = static_cast<int>(task % expert_tasks) * task_rows;
    const int count = std::min(task_rows, rows() - first_row);
    buffers[thread].resize(format().laid_out_bytes(task_rows, columns()));
    const RowBuffers stored = format().lay_out(buffers[thread].data(), count, columns());
    source.read_rows(expert, first_row, count, stored);
    if (format().has_row_scales) {
      std::memcpy(row_scales(expert, first_row), stored.row_scales, count * sizeof(float));
    }
    for (int row = 0; row < count; ++row) {
      copy_row<Direction::pack>(format(), columns(), format().skip_rows(stored, row, columns()),
                                panel(expert, first_row + row), row % kPanelRows);
    }
  });
  LoadProgress::add(source.bytes());
}

void PackedMatrix::read_rows(int expert, int first_row, int count, const RowBuffers& out) const {
  if (format().has_row_scales) {
    std::memcpy(out.row_scales, row_scales(expert, first_row), count * sizeof(float));
  }
  for (int row = first_row; row < first_row + count; ++row) {
    copy_row<Direction::unpack>(format(), columns(),
                                format().skip_rows(out, row - first_row, columns()),
                                panel(expert, row), row % kPanelRows);
  }
}

}  // namespace moerun::cpu
