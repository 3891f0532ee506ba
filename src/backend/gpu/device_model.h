// A model's blocks with their weights in device memory.
#pragma once

#include <variant>
#include <vector>

#include "backend/gpu/kernels/attention.h"
#include "backend/gpu/kernels/recurrence.h"
#include "backend/gpu/kernels/routing.h"
#include "backend/gpu/weight_placer.h"
#include "model/description.h"

namespace moerun::gpu {

// The kernels' arguments hold a block's shape and weights here. Forward adds the memory of a step.
struct DeviceMixer {
  Projections inputs;
  std::variant<AttentionBlock, GatedConvolution, Recurrence> core;
  bool is_rotary = false;
  PackedMatrix output;
};

struct ExpertStack {
  Routing routing;
  PackedMlp mlp;
};

// A dense feed-forward has no router, and one stack of one expert. A shared expert is a part of the
// routed stack where it can be, and otherwise a second stack.
struct DeviceFeedForward {
  Projections router;  // And the shared expert's gate.
  std::vector<ExpertStack> stacks;
  int width = 0;  // Of a routed expert.

  [[nodiscard]] bool is_routed() const { return !router.matrices.empty(); }
};

struct DeviceLayer {
  DeviceNorm mixer_norm;
  DeviceMixer mixer;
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
