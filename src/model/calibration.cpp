#include "model/calibration.h"

#include <algorithm>
#include <cmath>
#include <numbers>
#include <numeric>

#include "checkpoint/synthetic_weights.h"
#include "model/facts.h"

namespace moerun {
namespace {

// A sigmoid is flat where a softmax's random logits lie, so it gets half of them.
constexpr float kForSigmoid = 2;

// What blocks add to a stream of size 1.
constexpr float kMixerResult = 0.15F;
constexpr float kFeedForwardResult = 0.45F;

void shrink(std::vector<float>& values, float divisor) {
  for (float& value : values) {
    value /= divisor;
  }
}

void shrink(MatrixPtr& matrix, float divisor) {
  SyntheticRecipe recipe = matrix->recipe().value();
  recipe.deviation /= divisor;
  matrix = synthetic_matrix(matrix->name(), {matrix->experts(), matrix->rows(), matrix->columns()},
                            matrix->format(), recipe);
}

void shrink(Linear& linear, Role role, float divisor) {
  shrink(linear.weight, divisor);
  if (!linear.bias.empty()) {
    linear.bias = synthetic_bias(*linear.weight, role, divisor);
  }
}

void shrink(Convolution& convolution) {
  shrink(convolution.taps, std::sqrt(static_cast<float>(convolution.width)));
}

float size_of(const Norm& norm) {
  const float squares =
      std::inner_product(norm.gain.begin(), norm.gain.end(), norm.gain.begin(), 0.0F);
  return std::sqrt(squares / static_cast<float>(norm.gain.size()));
}

// A norm after an operation sets the size of its result, which would otherwise be about this.
void calibrate(std::optional<Norm>& after, const Operation& operation) {
  if (after) {
    shrink(after->gain, mlp_of(operation) != nullptr ? 1 / kFeedForwardResult : 1 / kMixerResult);
  }
}

// The mix then has `factor` times the size that the gain had before it was divided by the streams.
void calibrate(StreamMix& mix, Norm& norm, float factor) {
  constexpr float kMeanSquareShare = 0.27F;
  // The streams' gains have random signs, so their shares add as unrelated values do.
  shrink(norm.gain, std::sqrt(kMeanSquareShare / static_cast<float>(norm.groups)) / factor);
  shrink(mix.down.weight, size_of(norm));
  if (mix.inject.weight) {
    shrink(mix.inject.weight, size_of(norm));
  }
}

// About what the router's weights leave of the size of unrelated outputs, summed.
float routed_share(const RoutedExperts& block) {
  const auto count = static_cast<float>(block.top_k);
  if (block.rule == RouterRule::sparsemixer) {
    // More than is left: rounding can swap an expert of full weight, which must then change less.
    return 1.5F * std::sqrt(count);
  }
  if (block.rule == RouterRule::sigmoid_on_input) {
    return 0.6F * std::sqrt(count);
  }
  if (block.rule == RouterRule::sigmoid_of_chosen) {
    // Likewise, where there are so many experts that rounding often swaps one.
    constexpr float kMostExpertsThatSeldomSwap = 64;
    const float crowding = static_cast<float>(block.count()) / kMostExpertsThatSeldomSwap;
    return std::clamp(crowding, 1.0F, 3.0F) / std::sqrt(count);
  }
  return 1 / std::cbrt(count);
}

// `scale` is what the block multiplies its result by. This form serves a kind with no needs of its
// own.
template <class Mixer>
void calibrate(Mixer& block, float scale) {
  if constexpr (requires { block.convolution; }) {
    shrink(block.convolution);
  }
  shrink(block.output, Role::mixer_output, scale);
}

void calibrate(Attention& block, float scale) {
  const float amplitude = block.rope ? block.rope->amplitude : 1;
  const float sharpening =
      block.scale * std::sqrt(static_cast<float>(block.head_size)) * amplitude * amplitude;
  shrink(block.query, Role::query, sharpening);
  if (block.rope && block.rope->frequencies.back() == 0) {
    // Where it does not turn, a query's bias draws all tokens to the same keys and values.
    constexpr float kShrinking = 3;
    shrink(block.query.bias, kShrinking);
    shrink(block.value.bias, kShrinking);
  }
  if (block.query_norm) {
    shrink(block.query_norm->gain, sharpening);
  }
  shrink(block.output, Role::mixer_output, scale);
}

void calibrate(DeltaRule& block, float scale) {
  // Inputs are kept small, where SiLU has little mean: the state would pile that up, and all tokens
  // would pick the same experts. The norms undo any scale.
  constexpr float kShrinking = 3;
  shrink(block.qkv, Role::key, kShrinking);
  calibrate<DeltaRule>(block, scale);
}

void calibrate(GatedMlp& block, float scale) {
  constexpr float kOverSwiGlu = 2;  // A squared ReLU leaves 1.2 of its input, and SwiGLU 0.6.
  shrink(block.down, Role::down,
         block.activation.curve == Curve::relu_squared ? kOverSwiGlu * scale : scale);
}

void calibrate(NgramEmbedding& block, float scale) {
  constexpr float kShrinking = 6;  // To where SiLU has little mean, as for the delta rule.
  shrink(block.convolution.taps, kShrinking * scale);
  shrink(block.value.weight, scale);
}

void calibrate(RoutedExperts& block, float scale) {
  if (block.router_norm) {
    shrink(block.router_norm->gain, size_of(*block.router_norm));
  }
  if (block.rule == RouterRule::sigmoid_of_chosen || block.rule == RouterRule::sigmoid_on_input) {
    shrink(block.router, Role::router, kForSigmoid);
  }
  if (std::optional<SharedExpert>& shared = block.shared) {
    // A squared ReLU has a mean, which moves all tokens one way, so such an expert must add little.
    constexpr float kForItsMean = 4;
    const bool has_mean = shared->mlp.activation.curve == Curve::relu_squared;
    scale *= has_mean ? 1 : std::numbers::sqrt2_v<float>;
    calibrate(shared->mlp, (has_mean ? kForItsMean : 1) * (shared->gate ? scale / 2 : scale));
    if (shared->gate) {
      shrink(*shared->gate, Role::router, kForSigmoid);
    }
  }
  calibrate(block.experts, scale * block.weight_scale * routed_share(block));
}

}  // namespace

void calibrate(ModelDescription& model) {
  const bool is_tied = model.embedding == model.head.weight;
  shrink(model.embedding, model.embedding_scale);
  if (is_tied) {
    model.head.weight = model.embedding;
  }
  for (Block& block : model.blocks) {
    for (Branch& branch : block.branches) {
      std::visit([&](auto& operation) { calibrate(operation, block.scale); }, branch.operation);
      if (branch.mix) {
        calibrate(*branch.mix, branch.norm, 1);
      }
    }
    calibrate(block.after, block.branches.front().operation);
  }
  if (model.draft_head) {
    for (Block& block : model.draft_head->blocks) {
      std::visit([&](auto& operation) { calibrate(operation, block.scale); },
                 block.branches.front().operation);
    }
  }
  const float on_logits = model.logit_scale / (is_tied ? model.embedding_scale : 1);
  shrink(model.final_norm.gain, on_logits);
  shrink(model.final_norm.bias, on_logits);
  if (model.final_mix) {
    // The gain was drawn for a head as wide as all the streams.
    calibrate(*model.final_mix, model.final_norm, std::sqrt(static_cast<float>(model.streams)));
  }
}

}  // namespace moerun
