// A model as data over coarse blocks. Backends run these blocks, and never see a family's name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/matrix.h"

namespace moerun {

// gain * x / sqrt(mean(x^2) + epsilon). With a bias it is a LayerNorm: the mean of x is taken off
// first, and the bias is added last. Only the norms of the residual stream may have one.
struct Norm {
  std::vector<float> gain;
  float epsilon = 0;
  std::vector<float> bias{};
};

// Turns elements i and i + head_size / 2 of a head by the f32 angle position * frequencies[i].
// A family that pairs other elements, or turns only some, reorders its query and key rows and gives
// the rest a frequency of zero.
struct Rope {
  std::vector<float> frequencies;  // [head_size / 2], with any scaling applied.
  float amplitude = 1;             // Multiplies the cosine and the sine.
};

// Blocks that turn alike share one, so that a step computes its angles once.
using RopePtr = std::shared_ptr<const Rope>;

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
  RopePtr rope;              // Null if queries and keys do not turn.
  int segment = 0;  // If not 0, a token sees only those of its position / segment. No window then.
  // Queries are multiplied by 1 + temperature * ln(1 + (position + 1) / temperature_period), with a
  // division of integers.
  float temperature = 0;
  int temperature_period = 1;
  std::optional<Linear> gate{};  // Its sigmoid multiplies the heads' results before `output`.

  // The most positions that a token sees; 0 for all. This is the window that its cache needs.
  [[nodiscard]] int reach() const { return window + segment; }
};

// Causal and depthwise: y[t] = bias + sum over i of taps[i] * x[t + 1 - width + i]. A slot keeps
// the last width - 1 inputs, in f32. Like every recurrent state, they are zero at position 0.
struct Convolution {
  int width = 0;
  std::vector<float> taps;  // [channels, width]
  std::vector<float> bias;  // [channels], or empty.

  [[nodiscard]] int channels() const { return static_cast<int>(taps.size()) / width; }
};

// `input` gives b, c and x, one after another; the result is output(c * convolution(b * x)).
struct ShortConvolution {
  Linear input;
  Convolution convolution;
  Linear output;
};

// How a head forgets: with step = softplus(a + bias), its state is multiplied by exp(-rate * step).
struct Decay {
  std::vector<float> bias;  // [heads]
  std::vector<float> rate;  // [heads], exp(A_log).
};

// `input` gives z [heads, head_size], the convolution's input, and a [heads]. After the convolution
// and SiLU come x [heads, head_size], then B and C, each [groups, state_size]. Head h reads group
// h / (heads / groups): S = decay S + step x B^T, and y = S C + skip x. The result is
// output(norm(y * silu(z))), with one norm over all heads.
struct Mamba2 {
  int heads = 0;
  int head_size = 0;
  int state_size = 0;
  int groups = 1;
  Linear input;
  Convolution convolution;
  Decay decay;
  std::vector<float> skip;  // [heads]
  Norm norm;
  Linear output;
};

// After the convolution and SiLU, `qkv` gives q and k, each [key_heads, key_size], and v [heads,
// value_size]. q and k are divided by sqrt(sum of squares + 1e-6), and q by sqrt(key_size) too.
// Each head reads one key head: S = decay S, then S += sigmoid(b) (v - S k) k^T,
// and y = S q. The result is output(norm(y) * silu(z)), with the norm over each head.
struct DeltaRule {
  int heads = 0;
  int key_heads = 0;
  int key_size = 0;
  int value_size = 0;
  Linear qkv;
  Linear z;
  Linear a;
  Linear b;
  Convolution convolution;
  Decay decay;
  Norm norm;
  Linear output;
  bool cycles_keys = false;  // Head h reads key head h % key_heads, not h / (heads / key_heads).
};

// With g = min(gate, limit) and u = clamp(up, -limit, limit):
// g * sigmoid(sharpness * g) * (u + up_offset). The defaults give SwiGLU.
struct Activation {
  float sharpness = 1;
  float limit = __builtin_huge_valf();
  float up_offset = 0;

  bool operator==(const Activation&) const = default;
};

// down(activation(gate x, up x)), for each expert of the stacks.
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
  // Chosen by sigmoid + selection_bias instead. A weight is the sigmoid alone, divided by (the
  // chosen ones' sum + 1e-6).
  sigmoid_of_chosen,
  // With m a choice's logit, its weight is its softmax share among the experts j that were not
  // chosen before it and have (m - logit_j) / max(|logit_j|, m) <= 2 * jitter.
  sparsemixer,
  // The sigmoid of the logit multiplies the expert's input, and its result has a weight of one.
  sigmoid_on_input,
};

// Runs for every token, on the unscaled input, and is added to the routed experts' sum.
struct SharedExpert {
  GatedMlp mlp;
  std::optional<Linear> gate{};  // One row, whose sigmoid multiplies the result.
};

struct RoutedExperts {
  Linear router;
  RouterRule rule = RouterRule::softmax_of_chosen;
  int top_k = 0;
  GatedMlp experts;
  std::vector<float> selection_bias{};  // [experts], or empty; for sigmoid_of_chosen.
  float jitter = 0;                     // For sparsemixer.
  float weight_scale = 1;               // Multiplies every routed expert's weight.
  std::optional<SharedExpert> shared{};

  [[nodiscard]] int count() const { return router.weight->rows(); }
};

// The list of the kinds of block. Each is described in facts.cpp, and has a file in each backend.
using Operation =
    std::variant<Attention, ShortConvolution, Mamba2, DeltaRule, GatedMlp, RoutedExperts>;

// after(operation(norm(x)))
struct Branch {
  Norm norm;
  Operation operation;
  std::optional<Norm> after{};
};

// x = stream_scale * (x + scale * after(the sum of the branches))
struct Block {
  int layer = 0;  // As the checkpoint counts them, for reports. Most layers are two blocks.
  std::vector<Branch> branches;
  float scale = 1;
  std::optional<Norm> after{};
  float stream_scale = 1;

  // Whether its operation can add to the stream by itself.
  [[nodiscard]] bool is_plain() const {
    return branches.size() == 1 && !branches.front().after && !after && stream_scale == 1;
  }
};

struct ModelDescription {
  std::string name;    // The folder's, hub id's or config's, for reports.
  std::string family;  // For reports alone.
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  float embedding_scale = 1;
  float logit_scale = 1;
  MatrixPtr embedding;  // [vocab_size, hidden_size]
  std::vector<Block> blocks;
  Norm final_norm;
  Linear head;  // If tied, its weight is the same object as `embedding`, and is stored once.

  [[nodiscard]] int layers() const { return blocks.empty() ? 0 : blocks.back().layer + 1; }

  // Of all blocks, in order.
  [[nodiscard]] std::vector<const Operation*> operations() const {
    std::vector<const Operation*> all;
    for (const Block& block : blocks) {
      for (const Branch& branch : block.branches) {
        all.push_back(&branch.operation);
      }
    }
    return all;
  }
};

}  // namespace moerun
