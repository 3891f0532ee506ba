// Products of packed weights with bf16 activations.
#pragma once

#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/kernels/residual.h"
#include "backend/gpu/kernels/routing.h"
#include "backend/gpu/runtime.h"
#include "model/description.h"

namespace moerun::gpu {

// What becomes of a product's sums, after the bias.
enum class Ending : std::uint8_t {
  store,     // out[row] = scale * sums, in f32.
  gated,     // inner[row] = activation(even sums, odd sums), in bf16.
  residual,  // stream[token] += scale * the weighted sum over the token's experts.
};

// A row of the result is a token if the product is dense, and otherwise a routed row.
struct Product {
  PackedMatrix weights;
  int tokens = 0;

  // [rows, weights.columns()]. With a gated ending, a token's routed rows share its input.
  const Bf16* input = nullptr;
  const StepRow* input_rows = nullptr;  // If set, a dense product reads these rows of the input.

  Routing routing;
  RoutedRows routed;  // If null, a vector product makes the choices itself, from the scores.

  Ending ending = Ending::store;
  float scale = 1;
  float* out = nullptr;
  int out_stride = 0;
  Bf16* inner = nullptr;  // [rows, weights.rows() / 2]
  Activation activation;

  // The tiled product takes none of these.
  PendingFactor factor;  // Of a dense or gated product's input.
  ResidualStream stream;
  const float* next_gain = nullptr;  // Of the norm that follows a residual ending.
};

}  // namespace moerun::gpu
