#include "model/mlx_view.h"

#include <algorithm>

#include "model/row_view.h"

namespace moerun {
namespace {

constexpr std::string_view kMlxText = "language_model.";
constexpr std::string_view kMlxTrunk = "language_model.model.";

bool is_original_convolution(const Tensor& tensor) {
  return tensor.name.ends_with(".conv1d.weight") && tensor.shape.size() == 3 &&
         tensor.shape[2] != 1;
}

}  // namespace

MlxView::MlxView(FileWeights& files, const MakersLayout& layout) : files_(files), layout_(layout) {
  const auto any_tensor = [&](const auto& test) {
    return std::ranges::any_of(files.tensors(),
                               [&](const auto& entry) { return test(entry.second); });
  };
  if (any_tensor([](const Tensor& tensor) { return tensor.name.starts_with(kMlxTrunk); })) {
    layout_.trunk = {};
    layout_.centred_norms &= any_tensor(is_original_convolution);
  }
}

Linear MlxView::linear(const LinearRequest& request) {
  LinearRequest stored = request;
  stored.scope = stored_name(request.scope);
  stored.module = stored_name(request.module);
  if (auto* other = std::get_if<OtherModule>(&stored.fallback)) {
    other->module = stored_name(other->module);
    if (other->module == layout_.gate_and_up &&
        !files_.tensors().contains(stored.name() + ".weight")) {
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
  stored.is_centred = layout_.centred_norms && name.ends_with("norm.weight") &&
                      !name.ends_with("linear_attn.norm.weight");
  std::vector<float> values = files_.vector(stored);
  if (stored.is_centred) {
    std::ranges::transform(values, values.begin(), [](float value) { return 1 + value; });
  }
  return values;
}

std::string MlxView::stored_name(const std::string& name) const {
  if (layout_.trunk.empty() || !name.starts_with(kMlxText)) {
    return name;
  }
  return name.starts_with(kMlxTrunk) ? std::string(layout_.trunk) + name.substr(kMlxTrunk.size())
                                     : name.substr(kMlxText.size());
}

}  // namespace moerun
