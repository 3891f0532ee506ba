#pragma once

#include <optional>
#include <span>
#include <vector>

#include "backend/cpu/key_value_cache.h"
#include "backend/cpu/scratch.h"

namespace moerun::cpu {

// What attention needs to know of one token of a step. A sequence's tokens are consecutive.
struct TokenPlace {
  CacheView view;
  int position = 0;
  const float* turns = nullptr;  // RoPE's cosines, and then its sines: [head_size].
};

class AttentionBlock {
 public:
  AttentionBlock(const Layer& layer, const Capacity& capacity, Arena& arena, ThreadPool& pool);
  static ScratchSizes scratch_sizes(const Layer& layer, const Capacity& capacity);

  void run(const Machine& machine, std::span<const TokenPlace> places, const Residual& residual,
           Scratch& scratch);

 private:
  // A few tokens of one sequence, against a range of positions. A lone token's positions are split
  // among several tasks, whose results `merge` joins.
  struct Task {
    int first_token = 0;
    int tokens = 0;
    int first_position = 0;
    int last_position = 0;
    int first_part = 0;  // Its tokens' results are consecutive parts.
  };

  struct Plan {
    std::vector<Task> tasks;
    std::vector<int> first_parts;  // For each token, and one past the end.
  };

  // Each part holds, for each head, a softmax and the values weighted by its terms.
  struct Parts {
    std::vector<RunningSoftmax> softmaxes;  // [parts, heads]
    float* sums = nullptr;                  // [parts, heads, head_size]
  };

  [[nodiscard]] int first_visible(int position) const;
  [[nodiscard]] int projected_width() const { return (heads_ + 2 * kv_heads_) * head_size_; }
  [[nodiscard]] Plan plan(std::span<const TokenPlace> places) const;

  // Norms and turns one token's queries and keys, and caches its keys and values.
  void prepare(const TokenPlace& place, float* projected);

  void attend(const Kernels& kernels, const Task& task, int kv_head, const TokenPlace& first_place,
              const float* projected, Parts& parts) const;
  void merge(const Parts& parts, int first_part, int last_part, std::span<float> out) const;

  Norm norm_;
  int heads_;
  int kv_heads_;
  int head_size_;
  int window_;
  float scale_;
  std::optional<Norm> query_norm_;
  std::optional<Norm> key_norm_;
  std::vector<float> sinks_;
  PackedLinear query_;
  PackedLinear key_;
  PackedLinear value_;
  PackedLinear output_;
  KeyValueCache cache_;
};

}  // namespace moerun::cpu
