#pragma once

#include "model/description.h"

namespace moerun {

// Scales a synthetic model's weights to undo what its blocks multiply them by. Every block then
// adds a like share to the stream, routing stays even at any depth, and rounding is not amplified.
void calibrate(ModelDescription& model);

}  // namespace moerun
