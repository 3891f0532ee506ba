// A model as data over coarse blocks. Backends run these blocks, and never see a family's name.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/matrix.h"

namespace moerun {

// gain * x / sqrt(mean(x^2) + epsilon)
struct Norm {
  std::vector<float> gain;
  float epsilon = 0;
};

// Turns elements i and i + head_size / 2 of a head by the f32 angle position * frequencies[i].
struct Rope {
  std::vector<float> frequencies;  // [head_size / 2], with any scaling applied.
  float amplitude = 1;             // Multiplies the cosine and the sine.
};

// Causal attention. Query head h reads key and value head h / (heads / kv_heads).
struct Attention {
  int heads = 0;
  int kv_heads = 0;
  int head_size = 0;
  float scale = 0;  // Multiplies the scores.
  int window = 0;   // Positions that a token sees, its own included; 0 for all.
  Linear query;
  Linear key;
  Linear value;
  Linear output;
  std::optional<Norm> query_norm;  // Over each head, before RoPE. Both are set, or neither.
  std::optional<Norm> key_norm;
  std::vector<float> sinks;  // [heads] unscaled logits that join the softmax, or empty.
};

// With g = min(gate, limit) and u = clamp(up, -limit, limit):
// g * sigmoid(sharpness * g) * (u + up_offset). The defaults give SwiGLU.
struct Activation {
  float sharpness = 1;
  float limit = __builtin_huge_valf();
  float up_offset = 0;
};

// down(activation(gate x, up x)), for each expert of the stacks. Gate and up share a format.
struct GatedMlp {
  Linear gate;
  Linear up;
  Linear down;
  Activation activation;

  [[nodiscard]] int width() const { return gate.weight->rows(); }
};

// How the chosen experts are weighted. The largest logits are chosen; the lower index wins a tie.
enum class RouterRule : std::uint8_t {
  softmax_of_chosen,
  softmax_of_all,
};

struct RoutedExperts {
  Linear router;
  RouterRule rule = RouterRule::softmax_of_chosen;
  int top_k = 0;
  GatedMlp experts;

  [[nodiscard]] int count() const { return router.weight->rows(); }
};

using Mixer = std::variant<Attention>;
using FeedForward = std::variant<GatedMlp, RoutedExperts>;

// x += residual_scale * mixer(mixer_norm(x)), and then the same with the feed-forward.
struct Layer {
  Norm mixer_norm;
  Mixer mixer;
  Norm feed_forward_norm;
  FeedForward feed_forward;
};

struct ModelDescription {
  std::string name;    // The folder's, hub id's or config's, for reports.
  std::string family;  // For reports alone.
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  float embedding_scale = 1;
  float residual_scale = 1;
  float logit_scale = 1;
  Rope rope;
  MatrixPtr embedding;  // [vocab_size, hidden_size]
  std::vector<Layer> layers;
  Norm final_norm;
  Linear head;  // If tied, its weight is the same object as `embedding`, and is stored once.
};

// The bytes of all matrices as stored, a tied one counted once.
std::int64_t weight_bytes(const ModelDescription& model);

// The bytes of the matrices that one token's step reads: the chosen experts and all dense ones.
std::int64_t weight_bytes_per_token(const ModelDescription& model);

}  // namespace moerun
