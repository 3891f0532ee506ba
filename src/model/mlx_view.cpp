#include "model/mlx_view.h"

#include <algorithm>
#include <array>

#include "checkpoint/makers_formats.h"
#include "model/row_view.h"

namespace moerun {
namespace {

constexpr std::string_view kMlxText = "language_model.";
constexpr std::string_view kHeadPrefix = "lm_head";
constexpr std::string_view kDraftHead = "mtp.";

// transformers' own names for some modules, which it saves unless it restores the maker's.
constexpr std::array<MlxView::Respelling, 5> kRespellings{{
    {"block_sparse_moe.gate", "mlp.router", ".mlp.router.weight"},
    {"block_sparse_moe.", "mlp.", ".mlp.experts."},
    {"moe.input_linear.weight", "moe.experts.gate_up_proj", "moe.experts.gate_up_proj"},
    {"moe.output_linear.weight", "moe.experts.down_proj", "moe.experts.down_proj"},
    {"moe.router.layer", "moe.router", "moe.router.weight"},
}};

// The length of the parents that a text model gets from the classes around it when it is saved:
// any run of "model.", "language_model." and "backbone.".
std::size_t wrapping_of(std::string_view name) {
  std::string_view rest = name;
  while (rest.starts_with("model.") || rest.starts_with(kMlxText) ||
         rest.starts_with("backbone.")) {
    rest.remove_prefix(rest.find('.') + 1);
  }
  return name.size() - rest.size();
}

// Qwen3-VL's maker stores stacks as [experts, inputs, outputs], and transformers saves them the
// other way. One of a layer's two may be square, but together they tell.
bool has_transposed_experts(const Tensors& tensors) {
  constexpr std::string_view kDown = "down_proj";
  for (const auto& [name, down] : tensors) {
    if (name.ends_with(".experts.down_proj") && down.shape.size() == 3) {
      const auto both = tensors.find(name.substr(0, name.size() - kDown.size()) + "gate_up_proj");
      return both != tensors.end() &&
             both->second.shape == TensorShape{down.shape[0], down.shape[2], 2 * down.shape[1]};
    }
  }
  return false;
}

}  // namespace

MlxView::MlxView(FileWeights& files, const MakersLayout& layout)
    : files_(files),
      layout_(layout),
      transposes_experts_(has_transposed_experts(files.tensors().all())) {
  bool has_mlx_convolution = false;
  bool has_original_convolution = false;
  for (const auto& [name, tensor] : files.tensors().all()) {
    const std::string& wrapping = *wrappings_.insert(name.substr(0, wrapping_of(name))).first;
    const std::string_view bare = std::string_view(name).substr(wrapping.size());
    if (bare.starts_with("layers.")) {
      trunk_ = trunk_.value_or(wrapping);
    } else if (bare.starts_with(kHeadPrefix)) {
      head_ = head_.value_or(wrapping);
    } else if (bare.starts_with(kDraftHead)) {
      draft_head_ = wrapping;
    }
    if (name.ends_with(".conv1d.weight") && tensor.shape.size() == 3) {
      (tensor.shape[2] == 1 ? has_mlx_convolution : has_original_convolution) = true;
    }
  }
  const bool has_mlx_names = trunk_ && trunk_->starts_with(kMlxText);
  layout_.centred_norms &= has_original_convolution || !(has_mlx_convolution || has_mlx_names);
  head_ = head_.value_or(std::string(has_mlx_names ? kMlxText : ""));
  for (const Respelling& respelling : kRespellings) {
    if (std::ranges::any_of(files.tensors().all(), [&](const auto& entry) {
          return entry.first.find(respelling.sign) != std::string::npos;
        })) {
      respellings_.push_back(respelling);
    }
  }
}

Linear MlxView::linear(const LinearRequest& request) {
  LinearRequest stored = request;
  stored.scope = stored_name(request.scope);
  stored.module = stored_name(request.module);
  if (auto* each = std::get_if<ModulePerExpert>(&stored.fallback)) {
    each->list = stored_name(each->list);
    each->merged.tensor = stored_name(each->merged.tensor);
    each->merged.transposed = transposes_experts_;
  } else if (auto* stack = std::get_if<FusedStack>(&stored.fallback)) {
    stack->tensor = stored_name(stack->tensor);
  } else if (auto* other = std::get_if<OtherModule>(&stored.fallback)) {
    other->module = stored_name(other->module);
    if (other->module == layout_.gate_and_up && !has_matrix(files_.tensors(), stored.name())) {
      stored.module = other->module;
      stored.shape.rows *= 2;
      return half_of_rows(files_.linear(stored), request.role == Role::up);
    }
  }
  return files_.linear(stored);
}

std::vector<float> MlxView::vector(const VectorRequest& request) {
  VectorRequest stored = request;
  stored.tensor = stored_name(request.tensor);
  const std::string& name = stored.tensor;
  stored.is_centred = layout_.centred_norms && name.find("norm") != name.npos &&
                      !name.ends_with("linear_attn.norm.weight");
  std::vector<float> values = files_.vector(stored);
  if (stored.is_centred) {
    std::ranges::transform(values, values.begin(), [](float value) { return 1 + value; });
  }
  return values;
}

std::vector<std::int64_t> MlxView::integers(const IntegerRequest& request) {
  return files_.integers({stored_name(request.tensor), request.made_up});
}

void MlxView::skip(const std::string& module) {
  for (const std::string& wrapping : wrappings_) {
    files_.skip(wrapping + module.substr(wrapping_of(module)));
  }
}

std::string MlxView::stored_name(std::string name) const {
  const std::size_t wrapping = wrapping_of(name);
  if (std::string_view(name).substr(wrapping).starts_with(kHeadPrefix)) {
    name.replace(0, wrapping, head_.value_or(""));
  } else if (name.starts_with(kDraftHead)) {
    name.insert(0, draft_head_);
  } else if (wrapping > 0 && trunk_) {
    name.replace(0, wrapping, *trunk_);
  }
  for (const Respelling& respelling : respellings_) {
    if (const std::size_t at = name.find(respelling.ours); at != name.npos) {
      name.replace(at, respelling.ours.size(), respelling.theirs);
    }
  }
  return name;
}

}  // namespace moerun
