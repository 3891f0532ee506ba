#pragma once

#include "backend/gpu/pass.h"

namespace moerun::gpu {

// Makes the next branch's input from several normed streams, and the weights that its result will
// be added to each of them with.
void mix_streams(Pass& pass, const PackedMix& mix);

}  // namespace moerun::gpu
