// Attention over the paged cache.
#pragma once

#include "backend/cache_layout.h"
#include "backend/gpu/kernels/residual.h"
#include "backend/gpu/kernels/step_rows.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

// The query heads of a KV head that one block of decode attention serves.
constexpr int kHeadsOfBlock = 8;

struct AttentionBlock {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // 64, 128 or 256.
  float scale = 0;
  int window = 0;
  int chunk = 0;
  float temperature = 0;
  int temperature_period = 1;
  bool is_gated = false;
  const float* sinks = nullptr;
  DeviceNorm query_norm;  // The gains are null if there are no norms.
  DeviceNorm key_norm;
  LayerCache layout;
  Bf16* cache = nullptr;  // [pages, kv_heads, {keys, values}, kPageTokens, head_size]

  const int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
  const float2* rotations = nullptr;  // [rows, head_size / 2], or null for no RoPE.
  const float* projected = nullptr;   // [rows, projected_heads(), head_size]: q, k, v and any gate.
  Bf16* queries = nullptr;            // [rows, heads, head_size]: after the norm and RoPE.
  Bf16* mixed = nullptr;              // [rows, heads, head_size]: the result.

  [[nodiscard]] MOERUN_HOST_DEVICE int projected_heads() const {
    return (is_gated ? 2 : 1) * heads + 2 * kv_heads;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE int group() const { return heads / kv_heads; }
  [[nodiscard]] MOERUN_HOST_DEVICE int blocks_of_group() const {
    return ceil_div(group(), kHeadsOfBlock);
  }
};

// For sequences that have one token in the step. In a deep step, blocks split the positions, and a
// second kernel merges their results.
struct DecodeAttention : AttentionBlock {
  const RowRun* rows = nullptr;
  float* partials = nullptr;  // [rows, heads, splits, head_size + 4]
  int splits = 1;
};

// The most blocks of kHeadsOfBlock heads that are launched when positions are split.
constexpr int kMaxSplitBlocks = 256;

// Does nothing if there is one split.
void launch_merge_splits(Queue& queue, const DecodeAttention& attention, int rows);

// For sequences that have several: one kernel fills the cache and `queries`, and a second attends.
struct PrefillAttention : AttentionBlock {
  const RowRun* tiles = nullptr;
};

// Norms, RoPE and the cache write, for tiles of at most `tile_rows`.
void launch_prepare_heads(Queue& queue, const PrefillAttention& attention, int tiles,
                          int tile_rows);

}  // namespace moerun::gpu
