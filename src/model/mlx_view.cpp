#include "model/mlx_view.h"

#include <fmt/format.h>

#include <algorithm>

#include "base/fail.h"
#include "model/row_view.h"

namespace moerun {
namespace {

constexpr std::string_view kMlxText = "language_model.";
constexpr std::string_view kMlxTrunk = "language_model.model.";

bool is_convolution(const Tensor& tensor) {
  return tensor.shape.size() == 3 &&
         (tensor.name.ends_with(".conv1d.weight") || tensor.name.ends_with(".conv.weight"));
}

}  // namespace

MlxView::MlxView(WeightSource& files, const std::filesystem::path& folder,
                 const MakersLayout& layout)
    : files_(files), tensors_(map_tensors(folder)), layout_(layout) {
  const auto any_tensor = [&](const auto& test) {
    return std::ranges::any_of(tensors_, [&](const auto& entry) { return test(entry.second); });
  };
  if (any_tensor([](const Tensor& tensor) { return tensor.name.starts_with(kMlxTrunk); })) {
    layout_.trunk = {};
    layout_.centred_norms &= any_tensor(
        [](const Tensor& tensor) { return is_convolution(tensor) && tensor.shape[2] != 1; });
  }
}

Linear MlxView::linear(const LinearRequest& request) {
  LinearRequest stored = request;
  stored.scope = stored_name(request.scope);
  stored.module = stored_name(request.module);
  if (auto* other = std::get_if<OtherModule>(&stored.fallback)) {
    other->module = stored_name(other->module);
    if (other->module == layout_.gate_and_up && !tensors_.contains(stored.name() + ".weight")) {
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
  if (const auto found = tensors_.find(name);
      found != tensors_.end() && is_convolution(found->second)) {
    return read_taps(found->second, request.size);
  }
  unread_biases_.erase(name);
  std::vector<float> values = files_.vector(stored);
  if (layout_.centred_norms && name.ends_with("norm.weight") &&
      !name.ends_with("linear_attn.norm.weight")) {
    std::ranges::transform(values, values.begin(), [](float value) { return 1 + value; });
  }
  return values;
}

void MlxView::check_all_used() const {
  if (!unread_biases_.empty()) {
    const Tensor& tensor = tensors_.at(*unread_biases_.begin());
    fail("{}: tensor {} has no place in its convolution, as config.json describes it", tensor.file,
         tensor.name);
  }
}

std::string MlxView::stored_name(const std::string& name) const {
  if (layout_.trunk.empty() || !name.starts_with(kMlxText)) {
    return name;
  }
  return name.starts_with(kMlxTrunk) ? std::string(layout_.trunk) + name.substr(kMlxTrunk.size())
                                     : name.substr(kMlxText.size());
}

std::vector<float> MlxView::read_taps(const Tensor& tensor, int count) {
  const TensorShape& shape = tensor.shape;
  if (std::min(shape[1], shape[2]) != 1 || shape[0] * shape[1] * shape[2] != count) {
    fail(
        "{}: tensor {} has shape [{}], but config.json calls for {} taps of a depthwise "
        "convolution",
        tensor.file, tensor.name, fmt::join(shape, ", "), count);
  }
  if (tensor.type != "BF16" && tensor.type != "F16" && tensor.type != "F32") {
    fail("{}: tensor {} has type {}, expected floats", tensor.file, tensor.name, tensor.type);
  }
  const FloatType narrow = tensor.type == "F16" ? FloatType::f16 : FloatType::bf16;
  const FloatType type = tensor.type == "F32" ? FloatType::f32 : narrow;
  std::vector<float> taps(count);
  for (int i = 0; i < count; ++i) {
    taps[i] = read_float(type, tensor.data.get(), i);
  }
  const std::string module = tensor.name.substr(0, tensor.name.rfind('.'));
  files_.skip(module);
  if (tensors_.contains(module + ".bias")) {
    unread_biases_.insert(module + ".bias");
  }
  return taps;
}

}  // namespace moerun
