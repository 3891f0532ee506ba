// Attention over the paged cache.
#pragma once

#include "backend/cache_codes.h"
#include "backend/gpu/kernels/attention/pieces.h"
#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/common/step_rows.h"
#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

struct AttentionBlock {
  int heads = 0;
  int kv_heads = 0;
  int group = 0;      // Query heads for each of those.
  int head_size = 0;  // 64, 128, 256 or 512.
  float scale = 0;
  int window = 0;
  int segment = 0;
  int first_seen = 0;  // No later token sees the positions before it.
  float temperature = 0;
  int temperature_period = 1;
  bool is_gated = false;
  const float* sinks = nullptr;  // In units of log2.
  DeviceNorm query_norm;         // The gains are null if there are no norms.
  DeviceNorm key_norm;
  DeviceNorm value_norm;
  LayerCache layout;
  CacheType cache_type = CacheType::bf16;
  std::uint8_t* cache = nullptr;  // [pages, kv_heads, {keys, values}], each as in pages.cuh.

  const int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
  const Turn* turns = nullptr;  // [rows, turn_stride], from this block's table on; or null.
  int turn_stride = 0;
  const float* projected = nullptr;  // [rows, projected_stride]: queries, keys and the rest.
  int projected_stride = 0;
  int first_value = 0;  // Among those heads. The keys may serve as the values too.
  int first_gate = 0;
  void* queries = nullptr;    // [rows, heads, head_size] of KeyNumber: after the norm and RoPE.
  Bf16* mixed = nullptr;      // [rows, heads, head_size]: the result.
  float* partials = nullptr;  // [partials, heads, partial_floats()]

  [[nodiscard]] int blocks_of_group() const { return ceil_div(group, kHeadsOfBlock); }
  [[nodiscard]] int partial_floats() const { return head_size + 4; }
};

// Norms, RoPE and the cache write. Blocks are [rows, parts of the query, key and value heads].
struct PrepareHeads : AttentionBlock {
  static constexpr const char* kName = "prepare heads";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kWarps = 8;
  static constexpr int kWarpHeads = 3;

  const StepRow* rows = nullptr;
};

// Norms that span all query heads, and all key heads, in place. Blocks are [rows, those two].
struct NormAcrossHeads : AttentionBlock {
  static constexpr const char* kName = "norm across heads";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 512;

  float* values = nullptr;  // As `projected`.
};

constexpr int kMaxChosenGroups = 2048;

// What an indexer lets each row see: so many whole groups of positions, and the unfinished one.
struct ChosenGroups {
  // [rows, budget + 1]: where each starts, as its page * kPageTokens + its place there.
  int* starts = nullptr;
  int budget = 0;
  int group_bits = 0;  // A group has 2 to this power positions.

  [[nodiscard]] MOERUN_HOST_DEVICE int group_size() const { return 1 << group_bits; }
  [[nodiscard]] MOERUN_HOST_DEVICE int* starts_of(int row) const {
    return starts + row * (budget + 1);
  }
  [[nodiscard]] MOERUN_HOST_DEVICE int positions_seen_at(int position) const {
    return (budget << group_bits) + ((position + 1) & (group_size() - 1));
  }
};

struct AttentionPieces : AttentionBlock {
  const Piece* pieces = nullptr;
  ChosenGroups chosen{};  // Only for the pieces of sparse rows.
};

// For pieces of one row, which it prepares itself. Blocks are [parts of a group, KV heads,
// pieces].
struct DecodeAttention : AttentionPieces {
  static constexpr const char* kName = "decode attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;

  int pages_ahead = 0;      // That a block brings into L2 before its inputs are ready.
  int pieces_ahead = 0;     // If not zero, it also brings some of the piece that much later.
  bool shares_sms = false;  // With fewer registers, which only pays if blocks would take turns.
};

// For prepared sparse rows, with the same blocks.
struct SparseAttention : AttentionPieces {
  static constexpr const char* kName = "sparse attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;
};

// For prepared bands. Blocks are [KV heads, pieces, parts of the values' columns].
struct BandAttention : AttentionPieces {
  static constexpr const char* kName = "band attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kThreads = kBandQueries / 16 * kWarpLanes;
};

// The same for Hopper and a bf16 cache, with four more warps that only copy.
struct WgmmaAttention : AttentionPieces {
  static constexpr const char* kName = "wgmma attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kThreads = BandAttention::kThreads + 4 * kWarpLanes;
};

// For any prepared pieces. Blocks are [heads, rows of a piece, pieces].
struct PlainAttention : AttentionPieces {
  static constexpr const char* kName = "plain attention";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 128;
};

// Blocks are [parts of a head, heads, split rows].
struct MergeSplits : AttentionBlock {
  static constexpr const char* kName = "merge splits";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kWarps = 4;
  // Of a block. One SM would take microseconds to read all the splits of a lone row's head.
  static constexpr int kFewColumns = 32;
  static constexpr int kManyColumns = 64;

  const SplitRow* rows = nullptr;
  int columns = kManyColumns;
};

void launch_kernel(Queue& queue, const PrepareHeads& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const DecodeAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const NormAcrossHeads& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const SparseAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const BandAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const WgmmaAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PlainAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const MergeSplits& job, const LaunchShape& shape);

}  // namespace moerun::gpu
