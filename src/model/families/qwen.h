// What Qwen's families share.
#pragma once

#include "model/builder.h"

namespace moerun {

struct QwenExperts {
  bool has_dense_layers = false;  // By mlp_only_layers and decoder_sparse_step.
  bool normalized = true;         // The weights of the chosen.
  bool has_shared = false;
};

// A dense one if there are no `experts`.
Operation qwen_feed_forward(const Config& config, ModelBuilder& model,
                            const std::optional<QwenExperts>& experts);

// The vision tower, and the head that drafts.
void skip_qwen_extras(WeightSource& weights);

}  // namespace moerun
