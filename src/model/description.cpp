#include "model/description.h"

namespace moerun {
namespace {

std::int64_t expert_bytes(const GatedMlp& mlp) {
  return mlp.gate.weight->expert_bytes() + mlp.up.weight->expert_bytes() +
         mlp.down.weight->expert_bytes();
}

struct BlockBytes {
  bool chosen_experts_only = false;

  std::int64_t operator()(const Attention& block) const {
    return block.query.weight->bytes() + block.key.weight->bytes() + block.value.weight->bytes() +
           block.output.weight->bytes();
  }
  std::int64_t operator()(const GatedMlp& block) const { return expert_bytes(block); }
  std::int64_t operator()(const RoutedExperts& block) const {
    const int experts = chosen_experts_only ? block.top_k : block.count();
    return block.router.weight->bytes() + experts * expert_bytes(block.experts);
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

std::int64_t weight_bytes(const ModelDescription& model) {
  const bool tied = model.embedding == model.head.weight;
  return layer_and_head_bytes(model, {}) + (tied ? 0 : model.embedding->bytes());
}

std::int64_t weight_bytes_per_token(const ModelDescription& model) {
  return layer_and_head_bytes(model, {.chosen_experts_only = true});
}

}  // namespace moerun
