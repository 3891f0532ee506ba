// The kernels of an NgramEmbedding. The host reads its table, between the first two.
#pragma once

#include "backend/gpu/kernels/common/row_history.h"
#include "backend/gpu/kernels/stream/streams.h"

namespace moerun::gpu {

constexpr TokenId kBeforeStart = -1;

// Tells the host each token's id and those before it. A warp takes a run, and a lane a row.
struct ListNgrams {
  static constexpr const char* kName = "list n-grams";
  static constexpr KernelSet kKernels = KernelSet::portable;

  const RowRun* runs = nullptr;
  const StepRow* rows = nullptr;
  const TokenId* last_sampled = nullptr;
  RowHistory<TokenId> history;
  int tokens = 0;
  int length = 0;
  int* listed =
      nullptr;  // In pinned memory: `tokens`, and then [tokens, length], the latest first.
};

// Copies what the host found to the card. A block takes a token.
struct BringNgrams {
  static constexpr const char* kName = "bring n-grams";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 256;

  const Bf16* found = nullptr;
  Bf16* rows = nullptr;
  int width = 0;  // A multiple of 8.
};

struct NgramResults {
  ResidualStream stream;  // For its width alone.
  Streams streams;
  float scale = 1;
  float* projected = nullptr;  // [tokens, stride]: each stream's key, and then the value.
  int stride = 0;
};

// Adds the gated value to each stream, and leaves the convolution's input in place of its key.
// Blocks are [tokens, streams].
struct GateNgrams : NgramResults {
  static constexpr const char* kName = "gate n-grams";
  static constexpr KernelSet kKernels = KernelSet::portable;

  DeviceNorm key_norm;
  DeviceNorm convolution_norm;
};

// Adds the SiLU of the convolution. A thread takes four channels through a run.
struct ConvolveNgrams : NgramResults {
  static constexpr const char* kName = "convolve n-grams";
  static constexpr KernelSet kKernels = KernelSet::portable;
  static constexpr int kThreads = 128;

  const RowRun* runs = nullptr;
  RowHistory<float> history;
  const float* taps = nullptr;  // [width, channels], the latest first.
  const float* bias = nullptr;
  int width = 0;
  int dilation = 1;
};

void launch_kernel(Queue& queue, const ListNgrams& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const BringNgrams& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const GateNgrams& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const ConvolveNgrams& job, const LaunchShape& shape);

}  // namespace moerun::gpu
