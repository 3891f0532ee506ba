// The kernels that write the residual stream, and with it the input of the next product.
#pragma once

#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/kernels/step_rows.h"
#include "backend/gpu/runtime.h"

namespace moerun::gpu {

struct DeviceNorm {
  const float* gain = nullptr;  // Padded with zeros.
  float epsilon = 0;
};

// Whoever writes the stream also writes `normed` for the norm that comes next. A kernel whose blocks
// each own a strip cannot know the norm's factor. It leaves the factor out and writes `squares`,
// and the next product applies the factor to its sums.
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
  float2* rotations = nullptr;  // [tokens, pairs]: RoPE's cosines and sines, for all layers.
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
