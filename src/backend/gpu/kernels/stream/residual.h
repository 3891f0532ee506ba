// The kernels that write the residual stream, and with it the input of the next product.
#pragma once

#include "backend/gpu/kernels/common/launch.h"
#include "backend/gpu/kernels/common/step_rows.h"
#include "backend/gpu/kernels/formats/packed_matrix.h"

namespace moerun::gpu {

// In these kernels a block takes a token, and holds its part of the stream in registers.
constexpr int kMaxStreamThreads = 1024;
constexpr int kStreamFours = 2;  // Of a thread.
constexpr int kMaxStreamWidth = 4 * kStreamFours * kMaxStreamThreads;

struct DeviceNorm {
  const float* gain = nullptr;  // Padded with zeros.
  float epsilon = 0;
  const float* bias = nullptr;  // Set for a LayerNorm.
};

// The factor of a norm whose kernel could not know it, since its blocks each own a part of the row.
// They leave the factor out and write sums of squares, and the next product applies it to its sums.
struct PendingFactor {
  const float* squares = nullptr;  // [rows, count]
  int count = 0;                   // A multiple of 4, and 0 if no factor is pending.
  int width = 0;                   // Of the norm.
  float epsilon = 0;

  [[nodiscard]] MOERUN_HOST_DEVICE bool is_pending() const { return count > 0; }
};

// Whoever writes the stream also writes `normed` for the norm that comes next. A vector product
// leaves that norm's factor pending, in `squares`.
struct ResidualStream {
  float* values = nullptr;   // [tokens, stride]
  Bf16* normed = nullptr;    // [tokens, stride]
  float* squares = nullptr;  // [tokens, stride / kStripRows]
  int width = 0;
  int stride = 0;  // The width, padded to whole tiles.
};

// RoPE's rotation of one pair of elements, times its amplitude.
struct alignas(8) Turn {
  float cosine;
  float sine;
};

// The first kernel of a stage, which prepares what all its blocks share.
struct StartStage {
  static constexpr const char* kName = "start";
  static constexpr KernelSet kKernels = KernelSet::portable;

  const StepRow* rows = nullptr;
  ResidualStream stream;
  const float* frequencies = nullptr;  // [pairs], of all RoPE tables.
  const float* amplitudes = nullptr;   // Likewise.
  int pairs = 0;
  Turn* turns = nullptr;    // [tokens, pairs]
  int* counters = nullptr;  // To be cleared.
  int counter_count = 0;
  float* branch_results = nullptr;  // [tokens, stream.stride], to be cleared; or null.
};

// In the first stage, it also starts the stream.
struct Embedding : StartStage {
  static constexpr const char* kName = "embedding";

  PackedMatrix table;
  float scale = 1;
  const TokenId* last_sampled = nullptr;  // [slots]
  DeviceNorm norm;
};

// What a product stored for each of a token's routed rows.
struct StoredParts {
  const float* values = nullptr;   // [tokens, count, stream.stride], in bf16 if is_rounded.
  const float* weights = nullptr;  // [tokens, count], or null for ones.
  int count = 0;
  bool is_rounded = false;
};

// values += scale * the weighted sum of a token's parts; then the whole norm.
struct AddAndNormalize {
  static constexpr const char* kName = "add and normalize";
  static constexpr KernelSet kKernels = KernelSet::portable;
  // Past so many, a kernel with fewer registers serves blocks of up to so many threads.
  static constexpr int kManyTokens = 256;
  static constexpr int kThreadsOfMany = 512;

  ResidualStream stream;
  DeviceNorm norm;
  StoredParts parts;
  float scale = 1;
};

// Both `values` and `normed` become the weighted sum of a token's parts, with no norm.
struct SumParts : AddAndNormalize {
  static constexpr const char* kName = "sum parts";
};

// Ends a branch of a block that is not plain. Its result is `results` plus the parts. Norms that
// are absent have no gain.
struct CloseBranch : AddAndNormalize {
  static constexpr const char* kName = "close branch";

  float* results = nullptr;  // [tokens, stream.stride], left as zeros.
  float* sums = nullptr;     // Likewise in shape: of the branches so far.
  bool is_first = false;
  bool is_last = false;  // Only then does the stream change.
  DeviceNorm after_branch;
  DeviceNorm after_block;
  float stream_scale = 1;
  DeviceNorm router_norm;  // If the next branch has one, the stream goes through it too.
  Bf16* router_input = nullptr;
};

void launch_kernel(Queue& queue, const StartStage& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const Embedding& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const AddAndNormalize& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const SumParts& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const CloseBranch& job, const LaunchShape& shape);

}  // namespace moerun::gpu
