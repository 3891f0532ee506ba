#include "backend/gpu/attention_plan.h"

#include <algorithm>
#include <cstdint>
#include <functional>
#include <queue>

#include "base/numeric.h"

namespace moerun::gpu {
namespace {

// Splits are tried that fill the SMs once, and up to this many times.
constexpr int kMostWaves = 3;

// Kernel::positions of the two kernels.
constexpr int kDecodeStartPositions = 128;
constexpr int kBandStartPositions = 256;

bool is_split(const Piece& piece) {
  return piece.splits > 1;
}

}  // namespace

AttentionPlanner::AttentionPlanner(const AttentionKind& kind, int multiprocessors)
    : kind_(kind),
      multiprocessors_(multiprocessors),
      decode_{kind.kv_heads * ceil_div(kind.group, kHeadsOfBlock), kDecodeStartPositions},
      band_{kind.kv_heads * kind.column_parts, kBandStartPositions} {}

AttentionPlan AttentionPlanner::plan(std::span<const Piece> sequences) const {
  std::vector<Piece> lone_rows;
  std::vector<Piece> bands;
  std::vector<Piece> sparse_rows;
  int tokens = 0;
  for (const Piece& whole : sequences) {
    const auto part = [&](int before, int rows) {
      return Piece{whole.first_row + before, rows, whole.first_position + before, whole.slot};
    };
    const int dense_rows = std::clamp(kind_.sparse_from - whole.first_position, 0, whole.rows);
    for (int before = 0; before < dense_rows; before += band_rows()) {
      (whole.rows == 1 && kind_.column_parts == 1 ? lone_rows : bands)
          .push_back(part(before, std::min(band_rows(), dense_rows - before)));
    }
    for (int before = dense_rows; before < whole.rows; ++before) {
      sparse_rows.push_back(part(before, 1));
    }
    tokens += whole.rows;
  }
  AttentionPlan plan;
  int partials = 0;
  plan.lone_rows = deal(lone_rows, decode_, partials, plan.split_rows);
  plan.bands = deal(bands, band_, partials, plan.split_rows);
  plan.sparse_rows = deal(sparse_rows, decode_, partials, plan.split_rows);
  std::size_t padded = plan.split_rows.empty() ? 0 : 1;
  while (padded < plan.split_rows.size()) {
    padded *= 4;
  }
  plan.split_rows.resize(std::min<std::size_t>(padded, tokens));
  return plan;
}

PieceCounts AttentionPlanner::most_pieces(int tokens, int sequences) const {
  // Padding adds less than one wave more.
  return {sequences + pieces_in(kMostWaves + 1, decode_) + 1,
          tokens / band_rows() + sequences + pieces_in(kMostWaves + 1, band_) + 1,
          is_sparse() ? tokens + pieces_in(kMostWaves + 1, decode_) + 1 : 0, tokens};
}

int AttentionPlanner::most_partials(int tokens) const {
  const bool has_bands = tokens > 1 || kind_.column_parts > 1;
  const int of_bands = has_bands ? pieces_in(kMostWaves, band_) * std::min(tokens, band_rows()) : 0;
  return (is_sparse() ? 2 : 1) * pieces_in(kMostWaves, decode_) + of_bands;
}

int AttentionPlanner::positions_seen(const Piece& piece) const {
  const int before = kind_.segment > 0  ? piece.first_position % kind_.segment
                     : kind_.window > 0 ? std::min(piece.first_position, kind_.window - 1)
                                        : piece.first_position;
  return std::min(before + piece.rows - 1, kind_.sparse_from);
}

int AttentionPlanner::pieces_in(int waves, const Kernel& kernel) const {
  return waves * multiprocessors_ / kernel.blocks;
}

// Gives each its share of the pieces of so many waves, and puts those with the longest first.
std::vector<Piece> AttentionPlanner::split(std::vector<Piece> wholes, const Kernel& kernel,
                                           int waves) const {
  const auto work = [&](const Piece& whole) {
    return std::int64_t{positions_seen(whole)} + kernel.positions;
  };
  std::int64_t all_work = 0;
  for (const Piece& whole : wholes) {
    all_work += work(whole);
  }
  for (Piece& whole : wholes) {
    const auto share = static_cast<int>(work(whole) * pieces_in(waves, kernel) / all_work);
    whole.splits = std::max(1, std::min(share, ceil_div(positions_seen(whole), kernel.positions)));
  }
  std::ranges::stable_sort(wholes, std::greater(), [&](const Piece& whole) {
    return positions_seen(whole) / whole.splits;
  });
  return wholes;
}

// In positions, if each piece starts as soon as SMs are free. Merging costs as much as a start.
int AttentionPlanner::duration(std::span<const Piece> wholes, const Kernel& kernel) const {
  std::priority_queue<int, std::vector<int>, std::greater<>> free_at(
      std::greater<>(), std::vector<int>(std::max(1, pieces_in(1, kernel))));
  int end = 0;
  for (const Piece& whole : wholes) {
    for (int split = 0; split < whole.splits; ++split) {
      const int own_end =
          free_at.top() + kernel.positions + ceil_div(positions_seen(whole), whole.splits);
      free_at.pop();
      free_at.push(own_end);
      end = std::max(end, own_end);
    }
  }
  return end + (std::ranges::any_of(wholes, is_split) ? kernel.positions : 0);
}

std::vector<Piece> AttentionPlanner::deal(const std::vector<Piece>& wholes, const Kernel& kernel,
                                          int& partials, std::vector<SplitRow>& split_rows) const {
  std::vector<Piece> best = split(wholes, kernel, 0);
  int shortest = duration(best, kernel);
  for (int waves = 1; waves <= kMostWaves; ++waves) {
    std::vector<Piece> tried = split(wholes, kernel, waves);
    if (const int taken = duration(tried, kernel); taken < shortest) {
      shortest = taken;
      best = std::move(tried);
    }
  }

  std::vector<Piece> pieces;
  for (Piece piece : best) {
    piece.first_partial = partials;
    for (int row = 0; is_split(piece) && row < piece.rows; ++row) {
      split_rows.push_back({piece.first_row + row, partials, piece.splits});
      partials += piece.splits;
    }
    for (; piece.split < piece.splits; ++piece.split) {
      pieces.push_back(piece);
    }
  }
  if (std::ranges::any_of(best, is_split)) {
    const int waves = ceil_div(static_cast<int>(pieces.size()) * kernel.blocks, multiprocessors_);
    pieces.resize(pieces_in(waves, kernel));
  }
  return pieces;
}

}  // namespace moerun::gpu
