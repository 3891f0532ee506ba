// The smallest IQ types. No kernel knows their grids, so their weights become plain codes of more
// bits, counted in eighths of the block's step. Each block is 256 weights.
#pragma once

#include "checkpoint/gguf/block_codes.h"

namespace moerun::gguf {

constexpr float kWidenedUnit = 0.125F;
constexpr Format kWidenedIq1 = Format::nested_centred(6).with_row_scales();
constexpr Format kWidenedIq2 = Format::nested_centred(8).with_row_scales();

void widen_iq1_s(Bytes block, const RowBuffers& out);
void widen_iq1_m(Bytes block, const RowBuffers& out);
void widen_iq2_xxs(Bytes block, const RowBuffers& out);
void widen_iq2_s(Bytes block, const RowBuffers& out);

}  // namespace moerun::gguf
