#include "model/calibration.h"

#include <cmath>
#include <numbers>

#include "checkpoint/synthetic_weights.h"

namespace moerun {
namespace {

// A sigmoid is flat where a softmax's random logits lie, so it gets half of them.
constexpr float kForSigmoid = 2;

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
  return 1 / (block.rule == RouterRule::sigmoid_of_chosen ? std::sqrt(count) : std::cbrt(count));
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
  shrink(block.down, Role::down, scale);
}

void calibrate(RoutedExperts& block, float scale) {
  if (block.rule == RouterRule::sigmoid_of_chosen || block.rule == RouterRule::sigmoid_on_input) {
    shrink(block.router, Role::router, kForSigmoid);
  }
  if (std::optional<SharedExpert>& shared = block.shared) {
    scale *= std::numbers::sqrt2_v<float>;
    calibrate(shared->mlp, shared->gate ? scale / 2 : scale);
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
    }
  }
  const float on_logits = model.logit_scale / (is_tied ? model.embedding_scale : 1);
  shrink(model.final_norm.gain, on_logits);
  shrink(model.final_norm.bias, on_logits);
}

}  // namespace moerun
