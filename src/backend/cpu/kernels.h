// The inner loops that each tier provides, and the layouts that they read.
//
// A matrix is cut into panels of kPanelRows rows, interleaved so that a vector's lanes are rows and
// no product needs a sum across lanes. A panel is dealt out to a few strands of memory, which are
// read side by side and go on with the next panel: a core's prefetcher keeps more lines in flight
// for several long runs than for one. Scales have a strand of their own, which holds for each group
// the rows' scales and then any biases, and before each span's groups the rows' d and then any m.
// Each byte of a grid's scales counts as a scale. Floats lie in the order of panel_slot.
//
// - Floats and E4M3 values: the columns go to kFloatStrands strands in turn.
// - Codes: a row's block of kBlockColumns is as many words of four bytes as a code has bits. Strand
//   w holds, for each block, word w of each row. A word holds four 8-bit columns, or eight 4-bit
//   ones: the first four in its bytes' low halves, and the next four in the high halves. Fields of
//   two bits and of one fill a word in the same way. A code of 3, 5 or 6 bits is two fields, and
//   the words of low fields come first.
// - Grids: likewise, but a block's words are as stored, two of rows and then any one of signs.
#pragma once

#include <array>
#include <bit>
#include <cstdint>
#include <span>

#include "backend/cache_layout.h"
#include "checkpoint/format.h"

namespace moerun {
struct Activation;
}

namespace moerun::cpu {

constexpr int kPanelRows = 32;
constexpr int kBlockColumns = 32;
constexpr int kFloatStrands = 4;
constexpr int kCodeStep = kPanelRows * 4;
constexpr int kBatchInputs = 64;  // The most in a product with quantized weights.

struct Panel {
  std::uint8_t* start = nullptr;  // In the first strand.
  std::int64_t stride = 0;        // From one strand to the next, in bytes.
  int step = 0;                   // From a column or block to the next of its strand, likewise.
  std::uint8_t* scales = nullptr;

  [[nodiscard]] std::uint8_t* column(std::int64_t index) const {
    return start + index % kFloatStrands * stride + index / kFloatStrands * step;
  }
};

// Where a row's float lies among those of its panel. A word of two bf16 values holds rows r and
// r + 16, so a shift and a mask widen them all.
constexpr int panel_slot(FloatType type, int row) {
  constexpr int kHalf = kPanelRows / 2;
  return type == FloatType::bf16 ? row % kHalf * 2 + row / kHalf : row;
}

// The width of a code's low field.
constexpr int low_bits(int bits) {
  return static_cast<int>(std::bit_floor(static_cast<unsigned>(bits)));
}

// Whether weights multiply f32 activations rather than InputBlocks. E4M3 values span too many
// powers of two to be small integers.
constexpr bool takes_floats(const Format& format) {
  return format.encoding == Encoding::floats || format.encoding == Encoding::fp8 ||
         format.encoding == Encoding::mxfp8;
}

constexpr bool has_kernel(const Format& format) {
  const int bits = format.bits;
  switch (format.encoding) {
    case Encoding::nested_affine:
      return bits == 2 || bits == 4 || bits == 5;
    case Encoding::nested_centred:
      return bits == 3 || bits == 6 || bits == 8;
    case Encoding::affine:
    case Encoding::centred:
    case Encoding::zero_point:
    case Encoding::fp8:
      return ((bits >= 2 && bits <= 6) || bits == 8) && format.group % kBlockColumns == 0;
    default:
      return true;
  }
}

// What small signed weights are raised by, to make them unsigned.
constexpr int kRaise = 32;

// Consecutive activations, as scale * code.
struct InputBlock {
  std::array<std::int8_t, kBlockColumns> codes;
  float scale;
  float sum;                 // Of the rounded values: what a bias multiplies.
  std::uint32_t correction;  // A lane of the tier's Dots: -kRaise times the codes.
  std::uint32_t first_half_correction;
};

// sums[i][r] += the panel's row r times input i, over a range of columns.
template <class Input>
struct PanelProduct {
  Panel panel;
  Format format;
  int first_column = 0;  // 0 for quantized weights.
  int last_column = 0;
  std::span<const Input* const> inputs;
  float* sums = nullptr;
  std::int64_t sums_stride = kPanelRows;  // Always this for codes.
};

// A softmax over the scores seen so far.
struct RunningSoftmax {
  float largest = -1e30F;  // Finite, so that a page of masked scores changes nothing.
  float total = 0;         // Of exp(score - largest).
};

constexpr int kStateColumns = 32;

// One token's effect on a strip of a recurrent head's matrix S, whose lanes are values so that no
// sum crosses lanes: S = kept S, then S += strength key (values - key^T S), and at last
// results = query^T S.
struct StateUpdate {
  float* state = nullptr;  // [key_size, kStateColumns]
  int key_size = 0;
  const float* key = nullptr;
  const float* query = nullptr;
  const float* values = nullptr;
  float kept = 0;
  float strength = 0;
  bool corrects = false;  // If not, key^T S is left out.
  float* results = nullptr;
};

struct Kernels {
  void (*multiply_codes)(const PanelProduct<InputBlock>& product);
  void (*multiply_floats)(const PanelProduct<float>& product);

  // A NaN or an infinity among the values makes the block's scale one too.
  void (*quantize)(const float* values, std::span<InputBlock> blocks);

  // Replaces the gates, a multiple of kPanelRows, by the activation's results. An activation
  // without a gate has its inputs there, and `ups` is null.
  void (*activate)(const Activation& activation, std::span<float> gates, const float* ups);

  // Turns a page's scores into exp(score - largest), and rescales the weighted sums of earlier
  // pages, a multiple of kPanelRows, to the new largest.
  void (*absorb_scores)(std::span<float, kPageTokens> scores, RunningSoftmax& softmax,
                        std::span<float> sums);

  // sums[i] += left[i] * right[i]
  void (*multiply_add)(const float* left, const float* right, std::span<float> sums);

  // In place, on a multiple of kPanelRows.
  void (*silu)(std::span<float> values);

  void (*advance_state)(const StateUpdate& update);
};

const Kernels& portable_kernels();

// Each of these exists on its own architecture alone.
const Kernels& avx2_kernels();
const Kernels& avx512_kernels();
const Kernels& neon_kernels();

}  // namespace moerun::cpu
