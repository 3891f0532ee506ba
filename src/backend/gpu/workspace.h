// All device memory apart from the weights. Each function takes it from an arena of zeros.
#pragma once

#include <vector>

#include "backend/gpu/device_model.h"
#include "backend/gpu/kernels/sampler.h"

namespace moerun::gpu {

struct Caches {
  struct Layer {
    LayerCache layout;  // Of attention, as are the pages.
    Bf16* pages = nullptr;
    float* history = nullptr;  // Of a convolution.
    float* states = nullptr;   // Of a recurrence.
  };
  // Memory of which each slot, or each page of the pool, has its own part.
  struct Parts {
    std::uint8_t* start = nullptr;
    std::int64_t part_bytes = 0;
  };
  std::vector<Layer> layers;
  std::vector<Parts> slot_memory;
  std::vector<Parts> page_memory;
  int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
};

Caches place_caches(const DeviceModel& model, const Capacity& capacity, Arena& arena);

// Sized for the widest layer and Capacity::step_tokens.
struct Scratch {
  ResidualStream stream;
  ResidualStream unread_stream;  // The same values, for a sum whose norm nothing reads.
  float2* rotations = nullptr;
  float* projected = nullptr;
  Bf16* queries = nullptr;
  Bf16* mixed = nullptr;
  float* attention_partials = nullptr;
  Bf16* convolved = nullptr;
  ChunkWeights* chunk_weights = nullptr;
  float* raw = nullptr;
  float* mixed_squares = nullptr;

  float* scores = nullptr;
  RoutedRows routed;
  int* expert_counts = nullptr;  // Of every stack of experts, one after another.
  int expert_counts_size = 0;
  unsigned long long* distinct_experts = nullptr;
  Bf16* inner = nullptr;
  float* parts = nullptr;  // What a block adds to the stream, for each routed row.

  Sampler sampler;  // Without its rows, and where it delivers.
  SamplingRule* rules = nullptr;
  int logit_rows = 0;  // That sampler.logits holds.
};

Scratch place_scratch(const DeviceModel& model, const Capacity& capacity, Arena& arena);

}  // namespace moerun::gpu
