// The mixers that keep a state in a slot: the short convolution, Mamba-2 and the delta rule.
#pragma once

#include "backend/gpu/kernels/residual.h"
#include "backend/gpu/kernels/step_rows.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

constexpr int kTaps = 4;         // A narrower convolution is padded with zeros.
constexpr int kStateSize = 128;  // The keys that a row of a head's state has.
constexpr int kMaxHeadRows = 128;

struct DeviceConvolution {
  int channels = 0;
  const float* taps = nullptr;  // [kTaps, channels]
  const float* bias = nullptr;
  // [slots, kTaps, channels]. A position's input is kept at position % kTaps, so a decode step does
  // not overwrite what another of its blocks reads.
  float* history = nullptr;
  const float* projected = nullptr;  // [rows, stride]: all of the mixer's projections.
  int stride = 0;
};

// mixed = c * convolution(b * x), for each run. Runs have at most kScanChunkRows rows.
struct GatedConvolution : DeviceConvolution {
  const RowRun* runs = nullptr;
  Bf16* mixed = nullptr;
};

void launch_gated_convolution(Queue& queue, const GatedConvolution& job, int runs);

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
  float* states = nullptr;  // [slots, heads, head_rows, kStateSize]

  float* raw = nullptr;   // [rows, width()]: y, before the gate and the norm.
  Bf16* mixed = nullptr;  // [rows, width()]: after them.

  [[nodiscard]] MOERUN_HOST_DEVICE int width() const { return heads * head_rows; }
};

// Mamba-2's norm spans the heads, so a decode step leaves its factor pending, in a sum of squares
// for each so many rows.
constexpr int kRowsOfSquare = 8;

// For sequences that have one token in the step: the convolution and the recurrence in one kernel.
struct RecurrentStep : Recurrence {
  const RowRun* rows = nullptr;
  bool finishes = false;  // Also applies the gate and the norm, and so writes `mixed`, not `raw`.
  float* squares = nullptr;
};

void launch_recurrent_step(Queue& queue, const RecurrentStep& job, int rows);

// What the scan needs of one chunk of one head, apart from its queries, keys and values. The
// matrices are [token, earlier token], as the B operands of each eight tokens.
struct alignas(16) ChunkWeights {
  std::uint32_t mix[4][32][4];       // What each u adds to each y.
  std::uint32_t solve[4][32][4];     // For the delta rule: what each value adds to each u.
  float from_start[kScanChunkRows];  // The decay from the chunk's start through each token.
  float to_end[kScanChunkRows];      // What is left of each u in the state at the chunk's end.
};

// For sequences that have several: a convolution, and then a scan that writes `raw`.
struct RecurrentScan : Recurrence {
  const RowRun* sequences = nullptr;
  const RowRun* chunks = nullptr;
  Bf16* convolved = nullptr;        // [rows, channels]
  ChunkWeights* weights = nullptr;  // [chunks, heads]
};

void launch_scan_convolution(Queue& queue, const RecurrentScan& job, int chunks);

// From `raw` to `mixed`.
void launch_gate_and_norm(Queue& queue, const Recurrence& job, int rows);

}  // namespace moerun::gpu
