#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/indexer.h"

namespace moerun::cpu {

class AttentionBlock final : public PackedOperation {
 public:
  AttentionBlock(Norm norm, const Attention& source, const Loading& loading);
  static OperationNeed need(const Attention& source, const Capacity& capacity);

  void run(const Pass& pass) override;
  void fill_cache(const Pass& pass) override;
  void copy_slot(int from, int to) override;
  void copy_page(int from, int to) override;

 private:
  // A few tokens of one sequence, against a range of positions. In decoding, a token's positions
  // are split among several tasks, whose results `merge` joins. With an indexer, a position here is
  // a place among the chosen ones.
  struct Task {
    int first_token = 0;
    int tokens = 0;
    int first_position = 0;
    int last_position = 0;
    int split = 0;  // Which of each token's parts it computes.
  };

  struct Plan {
    std::vector<Task> tasks;
    std::vector<int> first_parts;  // For each token, and one past the end.
    std::vector<Choice> choices;   // For each token, if there is an indexer.

    // The last position that a token sees.
    [[nodiscard]] int last_visible(std::span<const TokenPlace> places, int token) const {
      return choices.empty() ? places[token].position : choices[token].count - 1;
    }
  };

  // Each part holds, for each head, a softmax and the values weighted by its terms.
  struct Parts {
    std::vector<RunningSoftmax> softmaxes;  // [parts, heads]
    float* sums = nullptr;                  // [parts, heads, head_size]
  };

  [[nodiscard]] int first_visible(int position) const;
  [[nodiscard]] Plan plan(std::span<const TokenPlace> places, std::vector<Choice> choices) const;

  // Norms and turns one token's key and the queries that share it, and caches the key and value.
  void prepare(const TokenPlace& place, int kv_head, float* projected);

  void attend(const Pass& pass, const Plan& work, const Task& task, int kv_head,
              const float* projected, Parts& parts) const;

  // Fills `out` with the results of one token's heads, from this one on.
  void merge(const Parts& parts, int first_part, int last_part, int first_head,
             std::span<float> out) const;

  // Merges every token's parts, through any gate, into what the output matrix reads.
  void finish(const Machine& machine, const Plan& work, const Parts& parts, const float* projected,
              Inputs& inner) const;

  Norm norm_;
  int heads_;
  int kv_heads_;
  int head_size_;
  int window_;
  int segment_;
  int first_seen_;
  int first_pair_;  // Of its RoPE table, or negative for none.
  bool gated_;
  bool keys_are_values_;
  bool norms_span_heads_;
  int projected_width_;
  float scale_;
  float temperature_;
  int temperature_period_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  std::optional<Norm> value_norm_;
  std::vector<float> sinks_;
  std::vector<PackedLinear> inputs_;  // Query and key; any value, indexer's two, and gate.
  PackedLinear output_;
  KeyValueCache cache_;
  std::optional<PackedIndexer> indexer_;
};

}  // namespace moerun::cpu
