// What the engine and the reports know of a block, whatever its kind.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "model/description.h"

namespace moerun {

// A short history is a ring by position, with room for so many more positions than are read. So a
// step may start that far before the end of the last one, and finds the history as it was.
constexpr int kMaxRewind = 7;

// What an operation keeps of a sequence.
struct CacheNeed {
  int position_values = 0;         // The keys and values of one position, in pages or a ring.
  int reach = 0;                   // The last positions that it reads; 0 for all.
  std::int64_t state_floats = 0;   // In the slot, short histories included.
  std::int64_t rewind_floats = 0;  // Those of them that only a rewound step reads.
};

struct NamedWeights {
  std::string_view role;
  const Linear* linear = nullptr;
  int chosen = 1;  // The matrices of the stack that one token reads.
};

struct OperationFacts {
  std::string summary;  // As "attention, 32 heads of 128".
  std::vector<NamedWeights> weights;
  CacheNeed cache{};
};

// It points into the operation.
OperationFacts facts_of(const Operation& operation);

std::vector<NamedWeights> weights_of(const std::optional<StreamMix>& mix);

CacheNeed cache_need(const Operation& operation);

// The stack of routed experts, or the dense feed-forward itself; null for a mixer.
const GatedMlp* mlp_of(const Operation& operation);

// The first routed experts, or else the first dense feed-forward, whose format names a model's.
const GatedMlp& main_mlp(const ModelDescription& model);

std::int64_t one_expert_bytes(const GatedMlp& mlp);

// The bytes of all matrices as stored, a tied one counted once. An n-gram table is not loaded, and
// does not count.
std::int64_t weight_bytes(const ModelDescription& model);

// Those of them that are the draft head's, and those that it reads to make one draft.
std::int64_t draft_head_bytes(const ModelDescription& model);
std::int64_t weight_bytes_per_draft(const ModelDescription& model);

// The bytes of the matrices that one token's step reads: the chosen experts and all dense ones.
std::int64_t weight_bytes_per_token(const ModelDescription& model);

}  // namespace moerun
