// All device memory apart from the weights. Each function takes it from an arena of zeros.
#pragma once

#include <vector>

#include "backend/gpu/device_model.h"
#include "backend/gpu/kernels/sampler.h"

namespace moerun::gpu {

struct Caches {
  struct Layer {
    LayerCache layout;
    Bf16* pages = nullptr;
  };
  std::vector<Layer> layers;
  int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
};

Caches place_caches(const DeviceModel& model, const Capacity& capacity, Arena& arena);

// Sized for the widest layer and Capacity::step_tokens.
struct Scratch {
  ResidualStream stream;
  float2* rotations = nullptr;
  float* projected = nullptr;
  Bf16* queries = nullptr;
  Bf16* mixed = nullptr;
  float* attention_partials = nullptr;
  unsigned* attention_arrivals = nullptr;

  float* scores = nullptr;
  RoutedRows routed;
  int* expert_counts = nullptr;  // [layers, most_experts]
  int most_experts = 0;
  unsigned long long* distinct_experts = nullptr;
  Bf16* inner = nullptr;
  float* parts = nullptr;  // What a block adds to the stream, for each routed row.

  Sampler sampler;  // Without its rows, and where it delivers.
  SamplingRule* rules = nullptr;
  int logit_rows = 0;  // That sampler.logits holds.
};

Scratch place_scratch(const DeviceModel& model, const Capacity& capacity, Arena& arena);

}  // namespace moerun::gpu
