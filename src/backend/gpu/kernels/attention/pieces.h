// How a step's attention is dealt to blocks. The host plans it, and kernels read the lists.
#pragma once

namespace moerun::gpu {

// The query heads of a KV head that one block of decode attention serves.
constexpr int kHeadsOfBlock = 8;

// The queries of a band: some tokens, each with all the query heads of one KV head.
constexpr int kBandQueries = 128;

constexpr int kWidestHead = 512;

// A warp's registers hold the queries and the results of a head up to this wide. A wider head has
// only the kernel of bands, in several blocks that each compute all its scores and some columns.
constexpr int kWidestWholeHead = 256;

constexpr int columns_of_block(int head_size) {
  return head_size > kWidestWholeHead ? 128 : head_size;
}

// Consecutive rows of one sequence, and one of `splits` equal parts of the positions that they see.
struct alignas(16) Piece {
  int first_row = 0;
  int rows = 0;  // 0 in a piece that only pads its list.
  int first_position = 0;
  int slot = 0;
  int split = 0;
  int splits = 1;
  int first_partial = 0;  // With several splits, row r leaves partial first + r * splits + split.
};

// A row whose result is in several partials.
struct alignas(16) SplitRow {
  int row = 0;
  int first_partial = 0;
  int splits = 0;  // 0 in one that only pads its list.
};

}  // namespace moerun::gpu
