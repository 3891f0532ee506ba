#include "checkpoint/tensor_table.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

namespace moerun {
namespace {

// How a maker's engine quantizes activations and caches. The weights do not depend on them.
constexpr std::array kUnusedEndings = {
    ".input_scale",      ".input_global_scale",
    ".input_zero_point", "activation_scale",
    ".output_scale",     ".q_scale",
    ".k_scale",          ".v_scale",
    ".kv_scale",         ".k_zero_point",
    ".v_zero_point",
};

[[noreturn]] void reject_type(const Tensor& tensor, std::string_view expected) {
  fail("{}: tensor {} has type {}, expected {}. Use the unquantized checkpoint, or a GGUF file",
       tensor.file, tensor.name, tensor.type, expected);
}

}  // namespace

const Tensor* TensorTable::find(std::string_view name) const {
  const auto found = tensors_.find(name);
  return found == tensors_.end() ? nullptr : &found->second;
}

const Tensor& TensorTable::take(const std::string& name) {
  const Tensor* const tensor = find(name);
  if (tensor == nullptr) {
    reject_mismatch("{}: config.json calls for tensor {}, which no safetensors file there has",
                    folder_, name);
  }
  used_.insert(tensor);
  taken_.push_back(tensor);
  return *tensor;
}

const Tensor& TensorTable::take(const std::string& name, const TensorShape& shape,
                                std::string_view reason) {
  const Tensor& tensor = take(name);
  if (tensor.shape != shape) {
    reject_mismatch("{}: tensor {} has shape [{}], but config.json calls for [{}]{}", tensor.file,
                    name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "), reason);
  }
  return tensor;
}

std::vector<float> TensorTable::take_floats(const std::string& name, const TensorShape& shape) {
  const Tensor& tensor = take(name, shape);
  const FloatType type = float_type(tensor);
  std::vector<std::uint8_t> bytes(tensor.data.size());
  tensor.data.read(0, tensor.data.size(), bytes.data());
  std::vector<float> values(value_count(shape));
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    values[i] = read_float(type, bytes.data(), i);
  }
  return values;
}

void TensorTable::skip(const std::string& name) {
  used_.insert(find(name));
}

void TensorTable::skip_under(const std::string& module) {
  const std::string prefix = module + ".";
  for (auto at = tensors_.lower_bound(prefix);
       at != tensors_.end() && at->first.starts_with(prefix); ++at) {
    used_.insert(&at->second);
  }
}

void TensorTable::check_all_used() const {
  for (const auto& entry : tensors_) {
    const Tensor& tensor = entry.second;
    const auto ends_it = [&](const char* ending) { return tensor.name.ends_with(ending); };
    if (!used_.contains(&tensor) && std::ranges::none_of(kUnusedEndings, ends_it)) {
      reject_mismatch("{}: tensor {} has no place in the model that config.json describes",
                      tensor.file, tensor.name);
    }
  }
}

FloatType float_type(const Tensor& tensor) {
  if (tensor.type == "BF16") {
    return FloatType::bf16;
  }
  if (tensor.type == "F16") {
    return FloatType::f16;
  }
  if (tensor.type != "F32") {
    reject_type(tensor, "F32, F16 or BF16");
  }
  return FloatType::f32;
}

const StoredBytes& data_of(const Tensor& tensor, std::string_view type) {
  if (tensor.type != type) {
    reject_type(tensor, type);
  }
  return tensor.data;
}

const StoredBytes& byte_scales_of(const Tensor& tensor, const Format& format) {
  const bool typed = tensor.type == (format.encoding == Encoding::nvfp4 ? "F8_E4M3" : "F8_E8M0");
  return typed ? tensor.data : data_of(tensor, "U8");
}

void check_fits(const Format& format, int columns, const Tensor& tensor) {
  if (!format.fits(columns)) {
    reject_mismatch(
        "{}: tensor {} cannot be {}, whose groups do not divide the {} columns of config.json",
        tensor.file, tensor.name, format_name(format), columns);
  }
}

}  // namespace moerun
