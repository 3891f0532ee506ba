// The kernels of a model with several residual streams. Its operations still see one: they read
// the mix of the streams from its `normed`, and add their result to its `values`, which are zeros.
#pragma once

#include "backend/gpu/kernels/stream/residual.h"

namespace moerun::gpu {

constexpr int kMaxStreams = kStripRows;

struct Streams {
  int count = 1;
  float* values = nullptr;      // [tokens, count, width]
  Bf16* normed = nullptr;       // Likewise.
  float* injections = nullptr;  // [tokens, kMaxStreams]: StreamMix::inject's results.
};

// Brings a result, which is the one stream's values plus the parts, into the several, and applies
// their next norm. Blocks are [tokens, 1 or streams].
struct SpreadResult : AddAndNormalize {
  static constexpr const char* kName = "spread result";

  enum class Way : std::uint8_t {
    copied,    // It is the embedding.
    injected,  // As StreamMix says.
    unused,    // The operation has added to the streams itself.
  };

  Streams streams;
  Way way = Way::injected;
};

// Prepares the one stream for an operation. A block takes a token.
struct MixStreams {
  static constexpr const char* kName = "mix streams";
  static constexpr KernelSet kKernels = KernelSet::portable;

  ResidualStream stream;
  Streams streams;
  const Bf16* shares = nullptr;  // As Streams::normed.
};

void launch_kernel(Queue& queue, const SpreadResult& job, const LaunchShape& shape);
void launch_kernel(Queue& queue, const MixStreams& job, const LaunchShape& shape);

}  // namespace moerun::gpu
