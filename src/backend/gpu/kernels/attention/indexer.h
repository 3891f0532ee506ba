// The kernels that choose what each row of sparse attention sees.
#pragma once

#include "backend/gpu/kernels/attention/attention.h"
#include "backend/gpu/kernels/common/row_history.h"

namespace moerun::gpu {

constexpr int kMaxIndexSize = 256;
constexpr int kMaxIndexHeads = 32;

struct IndexBlock {
  int heads = 0;
  int head_size = 0;  // A multiple of 8.
  ChosenGroups chosen;
  DeviceNorm query_norm;
  DeviceNorm key_norm;
  const float* frequencies = nullptr;
  float amplitude = 1;
  // [pages, head_size / 8, the groups of a page, 8], so that neighbouring threads read neighbours.
  Bf16* group_keys = nullptr;
  RowHistory<float> history;  // Of `keys`.

  const int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
  const float* queries = nullptr;  // [rows, stride], as projected.
  const float* keys = nullptr;     // Likewise.
  int stride = 0;

  [[nodiscard]] MOERUN_HOST_DEVICE int page_groups() const {
    return kPageTokens >> chosen.group_bits;
  }
};

// Caches the key of each group that the step makes whole. A block takes a run.
struct IndexKeys : IndexBlock {
  static constexpr const char* kName = "index keys";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 256;

  const RowRun* runs = nullptr;
};

// Some consecutive rows of the step. Both kernels pass over those that see all their groups.
struct IndexTurn : IndexBlock {
  const StepRow* rows = nullptr;
  float* scores = nullptr;  // [those rows, table_stride * page_groups()]
};

// Blocks are [parts of the groups, rows].
struct ScoreGroups : IndexTurn {
  static constexpr const char* kName = "score groups";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 128;
  static constexpr int kHeadsAtOnce = 4;
};

// A block takes a row.
struct ChooseGroups : IndexTurn {
  static constexpr const char* kName = "choose groups";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kMostThreads = 1024;
};

void launch_kernel(Queue& queue, const IndexKeys& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const ScoreGroups& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const ChooseGroups& job, const LaunchShape& shape);

}  // namespace moerun::gpu
