#include "checkpoint/synthetic_weights.h"

#include <array>
#include <cmath>
#include <string_view>
#include <utility>

#include "base/fail.h"

namespace moerun {
namespace {

// The embedding starts the residual stream at a deviation of 1. These are deviations on that scale.

// Of attention scores. Lower, and a long context averages attention's output away; higher, and the
// softmax amplifies rounding.
constexpr float kScores = 2;

// Attention passes on in full what all tokens share, and feed-forwards do not. It must therefore
// add less than they do, or a shared direction grows with depth and all tokens pick the same
// experts.
constexpr float kMixerOutput = 0.3F;
constexpr float kFeedForwardOutput = 0.75F;  // SwiGLU leaves 0.6 of it.

// Sharp enough that the last expert chosen, which rounding can swap, has little weight.
constexpr float kRouterLogits = 2;

// Wide enough that some positions of a trace are decided.
constexpr float kLogits = 4;

struct Deviations {
  float output = 1;  // For inputs of deviation 1.
  float bias = 0;    // As a share of that.
};

// Biases that move all tokens the same way are small, again for the sake of even routing.
Deviations deviations_of(Role role) {
  switch (role) {
    case Role::query:
      return {kScores, 0.2F};
    case Role::value:
      return {1, 0.07F};
    case Role::mixer_output:
      return {kMixerOutput, 0.07F};
    case Role::router:
      return {kRouterLogits, 0.05F};
    case Role::down:
      return {kFeedForwardOutput, 0.1F};
    default:
      return {1, 0.2F};
  }
}

std::uint64_t seed_of(std::string_view name) {
  std::uint64_t seed = 0;
  for (const unsigned char letter : name) {
    seed = random_bits(seed, letter);
  }
  return seed;
}

// Uniform between the bounds, and exact in bf16 as a checkpoint's values are.
std::vector<float> uniform_values(std::string_view name, std::int64_t count, float low,
                                  float high) {
  const std::uint64_t seed = seed_of(name);
  std::vector<float> values(count);
  for (std::int64_t i = 0; i < count; ++i) {
    values[i] = from_bf16(to_bf16(low + (high - low) * random_unit(seed, i)));
  }
  return values;
}

// Vectors that are not gains, by the end of their names.
struct Range {
  std::string_view suffix;
  float low = 0;
  float high = 0;
};

constexpr std::array kRanges = {
    // Together these make heads that remember from two to a few hundred tokens.
    Range{".A_log", -0.5F, 1},
    Range{".dt_bias", -5, -2},
    // Enough to change some choices of a sigmoid router, and too little to make them uneven.
    Range{".expert_bias", -0.015F, 0.015F},
    Range{".e_score_correction_bias", -0.015F, 0.015F},
    Range{".per_expert_scale", 0.75F, 1.25F},
    Range{".layer_scalar", 0.9F, 1.1F},
    // A sink then weighs about as much as 1 to 20 keys.
    Range{".sinks", kScores, kScores + 3},
};

// Of a norm's or a convolution's bias, as a share of the gain.
constexpr float kLargestBias = 0.1F;

// No file bounds what a config asks for. Vectors are made at once, and gpt-oss-120b has 41 million
// values in them. Matrices are not, but their bytes must add up within 63 bits.
constexpr std::int64_t kMaxVectorValues = 1 << 27;
constexpr double kMaxMatrixValues = 0x1p58;

constexpr std::pair<std::string_view, Format> kFileFormats[] = {
    {"Q4_0", Format::centred(4)},
    {"Q4_1", Format::affine(4, 32, FloatType::f16)},
    {"Q5_0", Format::centred(5)},
    {"Q5_1", Format::affine(5, 32, FloatType::f16)},
    {"Q8_0", Format::centred(8)},
    {"Q2_K", Format::nested_affine(2)},
    {"Q3_K", Format::nested_centred(3)},
    {"Q4_K", Format::nested_affine(4)},
    {"Q5_K", Format::nested_affine(5)},
    {"Q6_K", Format::nested_centred(6)},
    {"IQ2_XS", Format::grid(Encoding::iq2_xs)},
    {"IQ3_XXS", Format::grid(Encoding::iq3_xxs)},
    {"IQ3_S", Format::grid(Encoding::iq3_s)},
    {"IQ4_NL", Format::table()},
    {"IQ4_XS", Format::nested_table()},
    {"MXFP4", Format::mxfp4()},
    {"NVFP4", Format::nvfp4().with_row_scales()},
    {"fp8", Format::fp8()},
    {"int4g128", Format::zero_point(4, 128, FloatType::f16)},
};

}  // namespace

Format parse_synthetic_format(std::string_view name) {
  std::string known;
  for (const auto& [file_name, format] : kFileFormats) {
    if (name == file_name) {
      return format;
    }
    known += fmt::format(", {}", file_name);
  }
  try {
    return parse_format(name);
  } catch (const Error& error) {
    fail("{}{}", error.what(), known);
  }
}

void SyntheticWeights::count(const std::string& name, std::int64_t in_vectors, double in_matrices) {
  vector_values_ += in_vectors;
  matrix_values_ += in_matrices;
  if (vector_values_ > kMaxVectorValues || matrix_values_ > kMaxMatrixValues) {
    fail("cannot make random weights for {}: the config's sizes are far past any model's", name);
  }
}

Linear SyntheticWeights::linear(const LinearRequest& request) {
  const MatrixShape& shape = request.shape;
  const std::int64_t all_rows = std::int64_t{shape.experts} * shape.rows;
  // Without a bias, a family may still list the rows, to reorder them.
  const int listed_rows = request.role == Role::ngram_table ? 0 : shape.rows;
  count(request.name(), request.biased ? all_rows : listed_rows,
        static_cast<double>(all_rows) * shape.columns);
  Format format = (request.stacked() ? experts_ : dense_).format_for(request.role);
  // Random codes are made a word at a time.
  if (!format.fits(shape.columns) || shape.columns * std::int64_t{format.bits} % 64 != 0) {
    format = Format::floats(FloatType::bf16);
  }
  const Deviations deviations = deviations_of(request.role);
  // A head is sized like the embedding that it may be tied to; the final norm sizes the logits.
  const bool is_table = request.role == Role::embedding || request.role == Role::head ||
                        request.role == Role::ngram_table;
  const float inputs = is_table ? 1 : std::sqrt(static_cast<float>(shape.columns));
  Linear result;
  result.weight = synthetic_matrix(request.name(), shape, format,
                                   {seed_of(request.name()), deviations.output / inputs});
  if (request.biased) {
    result.bias = synthetic_bias(*result.weight, request.role);
  }
  return result;
}

std::vector<float> synthetic_bias(const Matrix& weight, Role role, float divisor) {
  const Deviations deviations = deviations_of(role);
  const float bound = std::sqrt(3.0F) * deviations.bias * (deviations.output / divisor);
  return uniform_values(weight.name() + ".bias", std::int64_t{weight.experts()} * weight.rows(),
                        -bound, bound);
}

std::vector<float> SyntheticWeights::vector(const VectorRequest& request) {
  count(request.tensor, request.size, 0);
  for (const Range& range : kRanges) {
    if (request.tensor.ends_with(range.suffix)) {
      return uniform_values(request.tensor, request.size, range.low, range.high);
    }
  }
  float gain = 1;
  if (request.role == Role::query_norm) {
    gain *= kScores;
  } else if (request.role == Role::final_norm) {
    gain *= kLogits / std::sqrt(static_cast<float>(request.size));
  }
  if (request.tensor.ends_with(".bias")) {
    return uniform_values(request.tensor, request.size, -kLargestBias * gain, kLargestBias * gain);
  }
  // With random signs, a tied head does not just predict its own input for ever.
  std::vector<float> gains =
      uniform_values(request.tensor, request.size, 0.75F * gain, 1.25F * gain);
  const std::uint64_t sign_seed = ~seed_of(request.tensor);
  for (int i = 0; i < request.size; ++i) {
    gains[i] *= random_bits(sign_seed, i) % 2 == 0 ? 1 : -1;
  }
  return gains;
}

}  // namespace moerun
