// The mixers that keep a state in a slot: the short convolution, Mamba-2 and the delta rule.
#pragma once

#include "backend/backend.h"
#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/common/step_rows.h"
#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

constexpr int kTaps = 4;         // A narrower convolution is padded with zeros.
constexpr int kStateSize = 128;  // The keys that a row of a head's state has.
constexpr int kMaxHeadRows = 128;

// A slot keeps each position's inputs at position % kHistoryRows. That spans the drafts to be
// replayed and a short run, so no block overwrites what another of the same step reads.
constexpr int kHistoryRows = kTaps - 1 + kMaxDrafts + kShortRows;

struct DeviceConvolution {
  static constexpr int kThreads = 64;  // Of a block, each with four channels.

  int channels = 0;
  const float* taps = nullptr;  // [kTaps, channels]
  const float* bias = nullptr;
  float* history = nullptr;          // [slots, kHistoryRows, channels]
  const float* projected = nullptr;  // [rows, stride]: all of the mixer's projections.
  int stride = 0;
};

// mixed = c * convolution(b * x), for each run. Runs have at most kLegRows rows.
struct GatedConvolution : DeviceConvolution {
  static constexpr const char* kName = "gated convolution";
  static constexpr KernelSet kKernels = KernelSet::portable;

  const RowRun* runs = nullptr;
  Bf16* mixed = nullptr;
};

// What one token's projections give a head, beside its convolved channels.
struct alignas(8) HeadInputs {
  float step;
  float beta;  // For the delta rule.
};

// Mamba-2 and the delta rule are one recurrence, over a state S of [head_rows, kStateSize]:
//
//   S = decay S + u key^T,  y = S query
//
// For Mamba-2, u is step * value. For the delta rule it is beta (value - decay S key).
struct Recurrence {
  bool is_delta = false;
  int heads = 0;
  int head_rows = 0;  // A multiple of 32.
  int key_heads = 0;
  bool cycles_keys = false;
  DeviceConvolution convolution;

  // Where the parts begin in a row of the projections.
  int convolved_column = 0;
  int gate_column = 0;
  int step_column = 0;
  int beta_column = 0;
  // And among the convolution's channels.
  int query_channel = 0;
  int key_channel = 0;
  int value_channel = 0;

  const float* step_bias = nullptr;  // [heads]
  const float* rate = nullptr;
  const float* skip = nullptr;  // For Mamba-2.
  DeviceNorm norm;
  bool has_sigmoid_gate = false;       // And not a SiLU.
  float* states = nullptr;             // [slots, heads, head_rows, kStateSize]
  HeadInputs* head_history = nullptr;  // [slots, kHistoryRows, heads], for drafts.

  float* raw = nullptr;   // [rows, width()]: y, before the gate and the norm.
  Bf16* mixed = nullptr;  // [rows, width()]: after them.

  [[nodiscard]] MOERUN_HOST_DEVICE int width() const { return heads * head_rows; }
  [[nodiscard]] MOERUN_HOST_DEVICE int key_head_of(int head) const {
    return cycles_keys ? head % key_heads : head / (heads / key_heads);
  }
  // Of the heads that share their keys, one keeps the convolution's inputs.
  [[nodiscard]] MOERUN_HOST_DEVICE bool owns_keys(int head) const {
    return cycles_keys ? head < key_heads : head % (heads / key_heads) == 0;
  }
};

// Mamba-2's norm spans the heads, so a decode step leaves its factor pending, in a sum of squares
// for each so many rows.
constexpr int kRowsOfSquare = 8;
constexpr int kRowLanes = kWarpLanes / kRowsOfSquare;  // Lanes that share a row of the state.

// For runs of up to kShortRows: the convolution and the recurrence in one kernel. Blocks are
// [heads, runs, parts of a head].
struct RecurrentStep : Recurrence {
  static constexpr const char* kName = "recurrent step";
  static constexpr KernelSet kKernels = KernelSet::portable;

  const RowRun* runs = nullptr;
  bool has_lone_rows = false;  // Whether every run is one row, with nothing to replay.
  bool finishes = false;  // Also applies the gate and the norm, and so writes `mixed`, not `raw`.
  float* squares = nullptr;
  int runs_ahead = 0;  // If not zero, a block brings into L2 the state of the run that much later.
};

// What the scan needs of one leg of one head, apart from its queries, keys and values. The
// matrices are [token, earlier token], as the B operands of each eight tokens.
struct alignas(16) LegWeights {
  std::uint32_t mix[4][32][4];    // What each u adds to each y.
  std::uint32_t solve[4][32][4];  // For the delta rule: what each value adds to each u.
  float from_start[kLegRows];     // The decay from the leg's start through each token.
  float to_end[kLegRows];         // What is left of each u in the state at the leg's end.
};

// For longer sequences: a convolution, and then a scan that writes `raw`.
struct LongRuns : Recurrence {
  const RowRun* sequences = nullptr;
  const RowRun* legs = nullptr;
  // [rows, channels]: for tensor cores, or else as they are. They share their memory.
  Bf16* convolved = nullptr;
  float* unrounded = nullptr;
  LegWeights* weights = nullptr;  // [legs, heads]
};

struct ScanConvolution : LongRuns {
  static constexpr const char* kName = "convolution";
  static constexpr KernelSet kKernels = KernelSet::portable;

  bool rounds = true;
};

// A warp takes one head of one leg. Blocks are [groups of heads, legs].
struct WeighLegs : LongRuns {
  static constexpr const char* kName = "weigh legs";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kWarps = 4;
};

// Blocks of both scans are [parts of a head, heads, sequences].
struct RecurrentScan : LongRuns {
  static constexpr const char* kName = "scan";
  static constexpr KernelSet kKernels = KernelSet::tensor;
  static constexpr int kWarps = 4;
  static constexpr int kBlockRows = kWarps * 16;  // Of a head's state.
};

struct PlainScan : LongRuns {
  static constexpr const char* kName = "plain scan";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kBlockRows = 32;
};

// From `raw` to `mixed`. Blocks are [rows, groups of Mamba-2's norm].
struct GateAndNorm : Recurrence {
  static constexpr const char* kName = "gate and norm";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 256;
};

void launch_kernel(Queue& queue, const GatedConvolution& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const RecurrentStep& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const ScanConvolution& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const WeighLegs& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const RecurrentScan& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const PlainScan& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const GateAndNorm& job, const LaunchShape& shape);

}  // namespace moerun::gpu
