// Cuts a step's attention into pieces of about equal work, so that every SM has some.
#pragma once

#include <compare>
#include <limits>
#include <span>
#include <vector>

#include "backend/gpu/kernels/attention/pieces.h"

namespace moerun::gpu {

// What the pieces of a block of attention depend on.
struct AttentionKind {
  int window = 0;
  int segment = 0;
  int kv_heads = 0;
  int group = 0;         // Query heads for each KV head.
  int column_parts = 1;  // The blocks that share the columns of a band's results.
  // From this position on a row sees only what an indexer chooses, which is fewer than that many.
  int sparse_from = std::numeric_limits<int>::max();

  bool operator==(const AttentionKind&) const = default;
};

struct PieceCounts {
  int lone_rows = 0;
  int bands = 0;
  int sparse_rows = 0;
  int split_rows = 0;

  auto operator<=>(const PieceCounts&) const = default;
};

// The longest pieces come first. Lists with splits are padded to a few lengths, so that one graph
// serves a sequence as it grows.
struct AttentionPlan {
  std::vector<Piece> lone_rows;    // Of the sequences that have one row in the step.
  std::vector<Piece> bands;        // Of the others.
  std::vector<Piece> sparse_rows;  // Of either.
  std::vector<SplitRow> split_rows;
};

class AttentionPlanner {
 public:
  AttentionPlanner(const AttentionKind& kind, int multiprocessors);

  // Takes each sequence of a step as one piece.
  [[nodiscard]] AttentionPlan plan(std::span<const Piece> sequences) const;

  // Bounds for any step of so many tokens.
  [[nodiscard]] PieceCounts most_pieces(int tokens, int sequences) const;
  [[nodiscard]] int most_partials(int tokens) const;

 private:
  // How one kernel runs pieces.
  struct Kernel {
    int blocks;     // Of each piece.
    int positions;  // That it reads in the time that a block takes to start and end.
  };

  [[nodiscard]] int band_rows() const { return kBandQueries / kind_.group; }
  [[nodiscard]] bool is_sparse() const {
    return kind_.sparse_from < std::numeric_limits<int>::max();
  }
  [[nodiscard]] int positions_seen(const Piece& piece) const;
  [[nodiscard]] int pieces_in(int waves, const Kernel& kernel) const;
  [[nodiscard]] std::vector<Piece> split(std::vector<Piece> wholes, const Kernel& kernel,
                                         int waves) const;
  [[nodiscard]] int duration(std::span<const Piece> wholes, const Kernel& kernel) const;
  [[nodiscard]] std::vector<Piece> deal(const std::vector<Piece>& wholes, const Kernel& kernel,
                                        int& partials, std::vector<SplitRow>& split_rows) const;

  AttentionKind kind_;
  int multiprocessors_;
  Kernel decode_;
  Kernel band_;
};

}  // namespace moerun::gpu
