// What the draft head's first product reads: a token's embedding, and the stream of the position
// before it. In both kernels a block takes a row of the step.
#pragma once

#include "backend/cache_layout.h"
#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

// The stream at each position, after the head's hidden_norm: in pages, or the last few in a ring.
struct HiddenCache {
  Bf16* values = nullptr;            // [pages, kPageTokens] or [slots, ring_rows] rows.
  int stride = 0;                    // Of a row.
  int ring_rows = 0;                 // 0 for pages.
  const int* page_tables = nullptr;  // [slots, table_stride]
  int table_stride = 0;
};

struct DraftInputs {
  static constexpr KernelSet kKernels = KernelSet::portable;

  const StepRow* rows = nullptr;
  ResidualStream stream;
  HiddenCache hidden;
  Bf16* joined = nullptr;  // [tokens, joined_stride]: the embedding, the stream, and zeros.
  int joined_stride = 0;
};

// Takes the normed embeddings from `stream`, and clears its values. Only a sequence's first row
// finds the stream before it in the cache, so KeepHidden must write that of the others.
struct JoinInputs : DraftInputs {
  static constexpr const char* kName = "join inputs";

  bool blanks_first_token = false;
};

// Norms `stream` twice, for the cache and for the row of `joined` that follows in its sequence.
struct KeepHidden : DraftInputs {
  static constexpr const char* kName = "keep hidden";

  DeviceNorm last_norm;
  DeviceNorm hidden_norm;
  const TokenId* drawn = nullptr;  // [tokens], or null.
  TokenId* next_tokens = nullptr;  // [slots], which get those as valid ids.
};

void launch_kernel(Queue& queue, const JoinInputs& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const KeepHidden& job, const LaunchShape& shape);

}  // namespace moerun::gpu
