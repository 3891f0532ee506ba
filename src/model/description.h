// A model as data over coarse blocks. Backends run these blocks, and never see a family's name.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "checkpoint/matrix.h"
#include "model/formulas.h"

namespace moerun {

// gain * x / sqrt(mean(x^2) + epsilon). With a bias it is a LayerNorm: the mean of x is taken off
// first, and the bias is added last. Only the norms of the residual stream may have one.
struct Norm {
  std::vector<float> gain;
  float epsilon = 0;
  std::vector<float> bias{};
  int groups = 1;  // x is so many equal parts, each with its own mean square. No bias with several.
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

// Makes attention sparse. Group g is the positions from g * group_size on, and is whole for a token
// at its last position or later. Its key is the mean of their results of `key`, through key_norm,
// and then turned as at its first position. A token's queries pass query_norm, and turn as at its
// own. A group's score is the sum over the heads of max(query . key, 0). The token sees the
// `budget` whole groups that score highest, where the lower index wins a tie, and the positions
// after the last whole group up to its own. So it may not see itself.
//
// A page keeps the keys of its groups, and a slot the last results of `key`, as for a convolution.
struct Indexer {
  int heads = 0;
  int head_size = 0;
  int group_size = 0;  // It divides kPageTokens.
  int budget = 0;
  Linear query;     // [heads, head_size] rows.
  Linear key;       // head_size rows.
  Norm query_norm;  // Over each head.
  Norm key_norm;
  RopePtr rope;  // Never null.

  // How many positions a token sees.
  [[nodiscard]] int visible(int position) const {
    const int whole = (position + 1) / group_size;
    return position + 1 - (whole > budget ? (whole - budget) * group_size : 0);
  }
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
  // Without a weight, the values are the results of `key`, before key_norm and RoPE. That norm then
  // covers one head.
  Linear value;
  Linear output;
  // Before RoPE. Both are set, or neither. A gain covers one head and serves each, or covers all.
  std::optional<Norm> query_norm;
  std::optional<Norm> key_norm;
  std::vector<float> sinks;  // [heads] unscaled logits that join the softmax, or empty.
  RopePtr rope;              // Null if queries and keys do not turn.
  int segment = 0;  // If not 0, a token sees only those of its position / segment. No window then.
  // Queries are multiplied by 1 + temperature * ln(1 + (position + 1) / temperature_period), with a
  // division of integers.
  float temperature = 0;
  int temperature_period = 1;
  std::optional<Linear> gate{};      // Its sigmoid multiplies the heads' results before `output`.
  std::optional<Norm> value_norm{};  // Over each head, before the cache.
  std::optional<Indexer> indexer{};  // No window or segment then.
  int first_seen = 0;                // No later token sees the positions before it. Likewise.

  [[nodiscard]] bool norms_span_heads() const {
    return query_norm && std::ssize(query_norm->gain) > head_size;
  }

  // The most positions that a token sees; 0 for all. This is the window that its cache needs.
  [[nodiscard]] int reach() const { return window + segment; }
};

// Causal and depthwise: y[t] = bias + sum over i of taps[i] * x[t - (width - 1 - i) * dilation]. A
// slot keeps the last inputs, in f32. Like every recurrent state, they are zero at position 0.
struct Convolution {
  int width = 0;
  std::vector<float> taps;  // [channels, width]
  std::vector<float> bias;  // [channels], or empty.
  int dilation = 1;

  [[nodiscard]] int channels() const { return static_cast<int>(taps.size()) / width; }

  // How far back it reads.
  [[nodiscard]] int span() const { return (width - 1) * dilation; }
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
// output(norm(y * silu(z))), where the norm's gain covers all heads, and each of its groups
// whole heads.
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
// and y = S q. The result is output(norm(y) * gate_curve(z)), with the norm over each head.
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
  Curve gate_curve = Curve::swish;  // Or sigmoid.
};

// down(activation(gate x, up x)), for each expert of the stacks.
struct GatedMlp {
  Linear gate;  // It may have no weight.
  Linear up;
  Linear down;
  Activation activation;

  [[nodiscard]] bool has_gate() const { return gate.weight != nullptr; }
  [[nodiscard]] int width() const { return up.weight->rows(); }
};

// Runs for every token, on the unscaled input, and is added to the routed experts' sum.
struct SharedExpert {
  GatedMlp mlp;
  std::optional<Linear> gate{};  // One row, whose sigmoid multiplies the result.
};

// The routed experts read in(x), and their weighted sum passes `out`. The router and a shared
// expert pass neither.
struct Latent {
  Linear in;
  Linear out;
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
  float sum_epsilon = 1e-6F;           // For sigmoid_of_chosen.
  std::vector<float> expert_scales{};  // [experts], or empty. Each multiplies its expert's result.
  // The router and a shared expert's gate read the stream through this norm, not the branch's.
  std::optional<Norm> router_norm{};
  std::optional<Latent> latent{};

  [[nodiscard]] int count() const { return router.weight->rows(); }
};

// Finds rows of a table by a token's id and those before it.
struct NgramHash {
  // Its row is first_row + (the exclusive or, for i < length, of multipliers[i] * id i) % rows.
  struct Head {
    int length = 0;
    int first_row = 0;
    int rows = 0;
  };

  // Id i is the token i places back. It is `separator` before position 0, and where one of the ids
  // from 1 to i is. Products wrap in 64 signed bits, and the remainder is never negative.
  std::vector<std::int64_t> multipliers;
  std::vector<Head> heads;
  int separator = 0;
};

// Reads the normed streams n, and gives each its own result. With e the heads' rows, one after
// another, and d[s] = key_norm(key e)[s] . n[s], stream s has
// u[s] = sigmoid(sign(d[s]) * sqrt(max(|d[s]|, 1e-6))) * value e. The result is
// u + silu(convolution(convolution_norm(u))). Both norms have a group for each stream. A slot keeps
// the last ids too.
struct NgramEmbedding {
  NgramHash hash;
  MatrixPtr table;  // Far too large to load: a step reads its rows on the host, from their source.
  Linear key;       // [streams, hidden_size] rows.
  Linear value;     // hidden_size rows.
  Norm key_norm;
  Norm convolution_norm;
  Convolution convolution;
};

// The list of the kinds of block. Each is described in facts.cpp, and has a file in each backend.
using Operation = std::variant<Attention, ShortConvolution, Mamba2, DeltaRule, GatedMlp,
                               RoutedExperts, NgramEmbedding>;

// How one operation works on several residual streams. With n the normed streams and
// m = sigmoid(up(silu(down n))), it reads the sum over the streams of m[s] * n[s]. Stream s gets
// its result times 2 * sigmoid(inject n)[s].
struct StreamMix {
  Linear down;    // Of [streams, hidden_size] columns.
  Linear up;      // Of as many rows.
  Linear inject;  // A row for each stream. The mix before the head has no weight here.
};

// after(operation(norm(x))). With several streams, `norm` covers them all, in a group for each, and
// every operation but an NgramEmbedding has a mix. Their blocks are otherwise plain, and their
// routers have no norm.
struct Branch {
  Norm norm;
  Operation operation;
  std::optional<Norm> after{};
  std::optional<StreamMix> mix{};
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
    const Branch& first = branches.front();
    return branches.size() == 1 && !first.after && !first.mix && !after && stream_scale == 1;
  }
};

// Guesses the tokens after the next (MTP). With h the model's stream at position p - 1, after its
// final norm, the head's stream at p starts as join(embedding_norm(embedding of token p),
// hidden_norm(h)). It passes the blocks and `norm`, and the model's output head then guesses token
// p + 1. Where the model has not reached p - 1, that normed stream stands for h.
//
// So what it caches at p depends on no later token, and is as good as the model's in a prefix.
struct DraftHead {
  Norm embedding_norm;
  Norm hidden_norm;
  Linear join;
  bool blanks_first_token = false;  // The embedding at position 1 counts as zeros.
  // All are plain. Only the first has a cache: it is full attention, and sees from position 1 on.
  std::vector<Block> blocks{};
  Norm norm{};
};

struct ModelDescription {
  std::string name;    // The folder's, hub id's or config's, for reports.
  std::string family;  // For reports alone.
  int hidden_size = 0;
  int vocab_size = 0;
  int max_context = 0;
  float embedding_scale = 1;
  float logit_scale = 1;
  float logit_cap = 0;  // If not 0, a scaled logit y becomes cap * tanh(y / cap).
  int streams = 1;      // Of hidden_size values. Each starts as the embedding.
  MatrixPtr embedding;  // [vocab_size, hidden_size]
  std::vector<Block> blocks;
  Norm final_norm;
  std::optional<StreamMix> final_mix{};  // With several streams.
  Linear head;  // If tied, its weight is the same object as `embedding`, and is stored once.
  std::optional<DraftHead> draft_head{};
  std::string why_no_draft_head{};  // If its family has one, and that was asked for.

  [[nodiscard]] int layers() const { return blocks.empty() ? 0 : blocks.back().layer + 1; }

  // Of all blocks, in order, but for the draft head's.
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
