// The recurrent mixers, token by token.
#pragma once

#include <span>
#include <vector>

#include "backend/reference/blocks.h"

namespace moerun::reference {

// For each token, the state_floats() of its sequence: the convolution's last inputs, [width - 1,
// channels], and then each head's matrix. A sequence's tokens come in order, and update it in turn.
using States = std::vector<std::span<float>>;

Vectors run_mixer(ThreadPool& pool, const ShortConvolution& block, const States& states,
                  const Vectors& x);
Vectors run_mixer(ThreadPool& pool, const Mamba2& block, const States& states, const Vectors& x);
Vectors run_mixer(ThreadPool& pool, const DeltaRule& block, const States& states, const Vectors& x);

}  // namespace moerun::reference
