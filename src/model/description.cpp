#include "model/description.h"

namespace moerun {
namespace {

std::int64_t expert_bytes(const GatedMlp& mlp) {
  return mlp.gate.weight->expert_bytes() + mlp.up.weight->expert_bytes() +
         mlp.down.weight->expert_bytes();
}

std::int64_t bytes_of(const std::optional<Linear>& linear) {
  return linear ? linear->weight->bytes() : 0;
}

template <class... Linears>
std::int64_t sum_bytes(const Linears&... linears) {
  return (linears.weight->bytes() + ...);
}

struct BlockBytes {
  bool chosen_experts_only = false;

  std::int64_t operator()(const Attention& block) const {
    return sum_bytes(block.query, block.key, block.value, block.output) + bytes_of(block.gate);
  }
  std::int64_t operator()(const ShortConvolution& block) const {
    return sum_bytes(block.input, block.output);
  }
  std::int64_t operator()(const Mamba2& block) const {
    return sum_bytes(block.input, block.output);
  }
  std::int64_t operator()(const DeltaRule& block) const {
    return sum_bytes(block.qkv, block.z, block.a, block.b, block.output);
  }
  std::int64_t operator()(const GatedMlp& block) const { return expert_bytes(block); }
  std::int64_t operator()(const RoutedExperts& block) const {
    const int experts = chosen_experts_only ? block.top_k : block.count();
    const std::int64_t shared =
        block.shared ? expert_bytes(block.shared->mlp) + bytes_of(block.shared->gate) : 0;
    return block.router.weight->bytes() + experts * expert_bytes(block.experts) + shared;
  }
};

struct StateFloats {
  std::int64_t operator()(const Convolution& convolution) const {
    return std::int64_t{convolution.channels()} * (convolution.width - 1);
  }
  std::int64_t operator()(const Attention& /*block*/) const { return 0; }
  std::int64_t operator()(const ShortConvolution& block) const {
    return (*this)(block.convolution);
  }
  std::int64_t operator()(const Mamba2& block) const {
    return (*this)(block.convolution) +
           std::int64_t{block.heads} * block.head_size * block.state_size;
  }
  std::int64_t operator()(const DeltaRule& block) const {
    return (*this)(block.convolution) +
           std::int64_t{block.heads} * block.value_size * block.key_size;
  }
};

std::int64_t layer_and_head_bytes(const ModelDescription& model, BlockBytes block_bytes) {
  std::int64_t bytes = model.head.weight->bytes();
  for (const Layer& layer : model.layers) {
    bytes += std::visit(block_bytes, layer.mixer) + std::visit(block_bytes, layer.feed_forward);
  }
  return bytes;
}

}  // namespace

std::int64_t state_floats(const Mixer& mixer) {
  return std::visit(StateFloats{}, mixer);
}

std::int64_t weight_bytes(const ModelDescription& model) {
  const bool tied = model.embedding == model.head.weight;
  return layer_and_head_bytes(model, {}) + (tied ? 0 : model.embedding->bytes());
}

std::int64_t weight_bytes_per_token(const ModelDescription& model) {
  return layer_and_head_bytes(model, {.chosen_experts_only = true});
}

}  // namespace moerun
