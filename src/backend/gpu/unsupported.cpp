#include "backend/gpu/unsupported.h"

#include <fmt/format.h>

#include <set>
#include <stdexcept>
#include <string_view>

#include "backend/gpu/blocks/operation.h"
#include "base/fail.h"

namespace moerun::gpu {
namespace {

struct Lacking {
  std::set<std::string_view> names;

  void note(bool is_used, std::string_view name) {
    if (is_used) {
      names.insert(name);
    }
  }

  void operator()(const Attention& block) {
    note(block.head_size == 512, "attention heads of 512");
    note(block.norms_span_heads(), "query and key norms over all heads");
    note(!block.value.weight, "keys as values");
    note(block.value_norm.has_value(), "normed values");
    note(block.indexer.has_value(), "sparse attention");
  }

  void operator()(const Convolution& convolution) {
    note(convolution.dilation > 1, "dilated convolutions");
  }

  void operator()(const ShortConvolution& block) { (*this)(block.convolution); }

  void operator()(const Mamba2& block) {
    (*this)(block.convolution);
    note(block.norm.groups > 1, "Mamba-2's norm by group");
  }

  void operator()(const DeltaRule& block) {
    (*this)(block.convolution);
    note(block.gate_curve != Curve::swish, "the delta rule's sigmoid gate");
  }

  void operator()(const GatedMlp& block) {
    note(!block.has_gate(), "feed-forwards without a gate");
    note(block.activation.curve == Curve::sigmoid, "a sigmoid as an activation");
    note(block.activation.curve == Curve::gelu, "GELU");
    note(block.activation.curve == Curve::relu_squared, "squared ReLU");
  }

  void operator()(const RoutedExperts& block) {
    (*this)(block.experts);
    if (block.shared) {
      (*this)(block.shared->mlp);
    }
    note(!block.expert_scales.empty(), "a scale for each expert");
    note(block.router_norm.has_value(), "a router's own norm");
    note(block.latent.has_value(), "latent experts");
  }

  void operator()(const NgramEmbedding& /*block*/) { note(true, "n-gram embeddings"); }
};

}  // namespace

void refuse_unsupported(const ModelDescription& model) {
  Lacking lacking;
  lacking.note(model.streams > 1, "several residual streams");
  lacking.note(model.logit_cap > 0, "capped logits");
  for (const Operation* operation : model.operations()) {
    std::visit(lacking, *operation);
  }
  if (!lacking.names.empty()) {
    fail("the GPU does not run {} yet: use --device cpu", fmt::join(lacking.names, ", "));
  }
}

template <>
std::unique_ptr<DeviceOperation> place(const NgramEmbedding& /*source*/, Placer& /*placer*/) {
  throw std::logic_error("refuse_unsupported lets no n-gram embedding through");
}

}  // namespace moerun::gpu
