// A model's blocks with their weights in device memory.
#pragma once

#include <optional>
#include <vector>

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/packed_matrix.h"
#include "backend/gpu/kernels/routing.h"
#include "backend/gpu/uploader.h"
#include "model/description.h"

namespace moerun::gpu {

struct DeviceAttention {
  AttentionBlock block;  // Its shape and weights; the Workspace has its cache.
  // Query, key and value, one after another. Neighbours in the same format are one matrix.
  std::vector<PackedMatrix> projections;
  PackedMatrix output;
};

// A dense feed-forward is the case of no router and one expert.
struct DeviceFeedForward {
  std::optional<PackedMatrix> router;
  Routing routing;       // Its shape and rule.
  PackedMatrix gate_up;  // Gate and up rows alternate.
  PackedMatrix down;
  Activation activation;
  int width = 0;  // Before padding.
};

struct DeviceLayer {
  DeviceNorm mixer_norm;
  DeviceAttention attention;
  DeviceNorm feed_forward_norm;
  DeviceFeedForward feed_forward;
};

struct DeviceModel {
  int hidden_size = 0;
  int vocab_size = 0;
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  const float* frequencies = nullptr;
  int rope_pairs = 0;
  float rope_amplitude = 1;
  PackedMatrix embedding;
  std::vector<DeviceLayer> layers;
  DeviceNorm final_norm;
  PackedMatrix head;
};

// Gives every weight its place in the arena, which is all zeros, and fills it if there is an
// uploader. Throws an Error if the kernels cannot run a block.
DeviceModel place_model(const ModelDescription& model, Arena& arena, Uploader* uploader);

}  // namespace moerun::gpu
