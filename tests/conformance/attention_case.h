// Models of one attention block.
#pragma once

#include <optional>

#include "conformance/schedule.h"

namespace moerun::conformance {

struct AttentionCase {
  int hidden = 128;
  int heads = 2;
  int kv_heads = 2;
  int head_size = 64;
  int window = 0;
  Format query = kBf16;
  Format key = query;
  Format value = query;
  Format output = query;
  bool biased = false;
  bool normed = false;
  bool sinks = false;
  int segment = 0;
  bool rotary = true;
  float temperature = 0;
  std::optional<Format> gate{};
  bool layer_norm = false;
  CacheType cache_type = CacheType::bf16;
  bool norms_span_heads = false;
  bool keys_are_values = false;
  bool normed_values = false;
  int still_pairs = 0;  // The last so many do not turn.
  Schedule schedule = alone();
  int first_checked = 0;  // The position before which no logits are asked for.
};

ModelDescription model_of(const AttentionCase& test);
Subject subject_of(const Conformance& target, const AttentionCase& test);
void check(const Conformance& target, const AttentionCase& test);

// Two sequences, each long enough to go round a ring several times, and then a new one.
Schedule round_a_ring();

}  // namespace moerun::conformance
