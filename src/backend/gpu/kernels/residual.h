// The kernels that write the residual stream, and with it the input of the next product.
#pragma once

#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/kernels/step_rows.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

constexpr int kMaxStreamWidth = 8192;  // A block holds a token's in registers.

struct DeviceNorm {
  const float* gain = nullptr;  // Padded with zeros.
  float epsilon = 0;
  const float* bias = nullptr;  // Set for a LayerNorm.
};

// The factor of a norm whose kernel could not know it, since its blocks each own a part of the row.
// They leave the factor out and write sums of squares, and the next product applies it to its sums.
struct PendingFactor {
  const float* squares = nullptr;  // [rows, count], with a count that 4 divides; or null for none.
  int count = 0;
  int width = 0;  // Of the norm.
  float epsilon = 0;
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

// The first kernel of a step.
struct Embedding {
  PackedMatrix table;
  float scale = 1;
  const StepRow* rows = nullptr;
  const TokenId* last_sampled = nullptr;  // [slots]
  ResidualStream stream;
  DeviceNorm norm;
  const float* frequencies = nullptr;  // [pairs]
  int pairs = 0;
  float amplitude = 1;
  float2* rotations = nullptr;   // [tokens, pairs]: RoPE's cosines and sines, for all layers.
  int* expert_counts = nullptr;  // Of all layers, to be cleared.
  int expert_counts_size = 0;
};

void launch_embedding(Queue& queue, const Embedding& embedding, int tokens);

// values += scale * the weighted sum of a token's parts; then the whole norm.
struct AddAndNormalize {
  ResidualStream stream;
  DeviceNorm norm;
  const float* parts = nullptr;    // [tokens, parts_per_token, stream.stride]
  const float* weights = nullptr;  // [tokens, parts_per_token], or null for ones.
  int parts_per_token = 0;
  float scale = 1;
};

void launch_add_and_normalize(Queue& queue, const AddAndNormalize& job, int tokens);

}  // namespace moerun::gpu
