// Attention over the paged cache.
#pragma once

#include "backend/cache_layout.h"
#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/common/step_rows.h"
#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

// The query heads of a KV head that one block of decode attention serves.
constexpr int kHeadsOfBlock = 8;

struct AttentionBlock {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;  // 64, 128 or 256.
  float scale = 0;
  int window = 0;
  int segment = 0;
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
  const Turn* turns =
      nullptr;  // [rows, turn_stride], from this block's table on; null for no RoPE.
  int turn_stride = 0;
  const float* projected = nullptr;  // [rows, projected_heads(), head_size]: q, k, v and any gate.
  Bf16* queries = nullptr;           // [rows, heads, head_size]: after the norm and RoPE.
  Bf16* mixed = nullptr;             // [rows, heads, head_size]: the result.

  [[nodiscard]] MOERUN_HOST_DEVICE int projected_heads() const {
    return (is_gated ? 2 : 1) * heads + 2 * kv_heads;
  }
  [[nodiscard]] MOERUN_HOST_DEVICE int group() const { return heads / kv_heads; }
  [[nodiscard]] MOERUN_HOST_DEVICE int blocks_of_group() const {
    return ceil_div(group(), kHeadsOfBlock);
  }
};

// The fewest positions that are worth a split of their own.
constexpr int kSplitPositions = 128;

// The most blocks of kHeadsOfBlock heads that are launched when positions are split.
constexpr int kMaxSplitBlocks = 256;

// Attention for runs of rows. If blocks split a row's positions, MergeSplits joins their results.
struct AttentionRuns : AttentionBlock {
  const RowRun* runs = nullptr;
  float* partials = nullptr;  // [runs, heads, splits, head_size + 4]
  int splits = 1;
};

// Norms, RoPE and the cache write. Blocks are [rows of a run, runs].
struct PrepareHeads : AttentionRuns {
  static constexpr const char* kName = "prepare heads";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kWarps = 8;
};

// For runs of one row, which it prepares itself. Blocks are [splits, groups of query heads, runs].
struct DecodeAttention : AttentionRuns {
  static constexpr const char* kName = "decode attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;
};

// For prepared bands of up to kQueryBandRows. Blocks are [heads, bands].
struct PrefillAttention : AttentionRuns {
  static constexpr const char* kName = "prefill attention";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kWarpRows = 16;
  static constexpr int kThreads = kQueryBandRows / kWarpRows * kWarpLanes;

  bool uses_wgmma = false;
};

// For any prepared runs. Blocks are [heads, splits or else rows of a run, runs].
struct PlainAttention : AttentionRuns {
  static constexpr const char* kName = "plain attention";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 128;
};

// Blocks are [parts of a head, heads, runs]. One SM would take microseconds to read all splits.
struct MergeSplits : AttentionRuns {
  static constexpr const char* kName = "merge splits";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kColumns = 32;
  static constexpr int kWarps = 4;
};

void launch_kernel(Queue& queue, const PrepareHeads& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const DecodeAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PrefillAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PlainAttention& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const MergeSplits& job, const LaunchShape& shape);

}  // namespace moerun::gpu
