#include "checkpoint/file_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <functional>
#include <numeric>
#include <utility>

#include "base/fail.h"
#include "checkpoint/damage.h"

namespace moerun {
namespace {

// For weights that contradict the config.
template <class... Args>
[[noreturn]] void reject_mismatch(fmt::format_string<Args...> fault, Args&&... args) {
  fail("{}. Check that config.json and the weights are of the same model",
       fmt::format(fault, std::forward<Args>(args)...));
}

[[noreturn]] void reject_type(const Tensor& tensor, std::string_view expected) {
  fail(
      "{}: tensor {} has type {}, expected {}. Use the unquantized checkpoint, or an MLX "
      "conversion",
      tensor.file, tensor.name, tensor.type, expected);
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

StoredBytes data_of(const Tensor& tensor, std::string_view type) {
  if (tensor.type != type) {
    reject_type(tensor, type);
  }
  return tensor.data;
}

StoredBytes byte_scales_of(const Tensor& tensor, const Format& format) {
  const bool typed = tensor.type == (format.encoding == Encoding::nvfp4 ? "F8_E4M3" : "F8_E8M0");
  return typed ? tensor.data : data_of(tensor, "U8");
}

TensorShape extended(TensorShape shape, std::int64_t size) {
  shape.push_back(size);
  return shape;
}

RowSelection select_rows(RowShare share, int rows) {
  if (share == RowShare::all) {
    return {rows};
  }
  const std::int64_t stored_rows = 2 * std::int64_t{rows};
  if (share == RowShare::even || share == RowShare::odd) {
    return {stored_rows, share == RowShare::odd ? 1 : 0, 2};
  }
  return {stored_rows, share == RowShare::second_half ? rows : 0};
}

void check_fits(const Format& format, int columns, const Tensor& tensor) {
  if (!format.fits(columns)) {
    reject_mismatch(
        "{}: tensor {} cannot be {}, whose groups do not divide the {} columns of config.json",
        tensor.file, tensor.name, format_name(format), columns);
  }
}

// Training changes the first rows, or for added tokens the last, so the ends tell.
bool is_copy(const Tensor& first, const Tensor& second) {
  const std::int64_t count = std::min<std::int64_t>(first.data.size(), 1 << 20);
  const auto same_from = [&](std::int64_t start) {
    return first.data.text(start, count) == second.data.text(start, count);
  };
  return first.shape == second.shape && same_from(0) && same_from(first.data.size() - count);
}

}  // namespace

FileWeights::FileWeights(const std::filesystem::path& folder, const Config& config)
    : folder_(folder.string()), quantization_(config), tensors_(open_tensors(folder)) {}

Linear FileWeights::linear(const LinearRequest& request) {
  taken_.clear();
  Linear result = read_any_layout(request);
  for (const Tensor* tensor : taken_) {
    check_written(*tensor, request.role);
  }
  return result;
}

Linear FileWeights::read_any_layout(const LinearRequest& request) {
  const auto* other = std::get_if<OtherModule>(&request.fallback);
  const bool has_other =
      other != nullptr && tensors_.contains(request.scope + other->module + ".weight");
  if (!tensors_.contains(request.name() + ".weight")) {
    if (const auto* layout = std::get_if<ModulePerExpert>(&request.fallback)) {
      return tensors_.contains(request.scope + layout->merged.tensor)
                 ? read_fused(request, layout->merged)
                 : read_per_expert(request, *layout);
    }
    if (const auto* layout = std::get_if<FusedStack>(&request.fallback)) {
      return read_fused(request, *layout);
    }
    if (has_other) {
      return read_whole(request, request.scope + other->module);
    }
  } else if (has_other && request.role == Role::embedding) {
    skip_tied_copy(request.name(), request.scope + other->module);
  }
  return read_whole(request, request.name());
}

// Only floats of one type are compared, since a copy may have been quantized otherwise.
void FileWeights::skip_tied_copy(const std::string& embedding, const std::string& head) {
  const Tensor& original = tensors_.at(embedding + ".weight");
  const Tensor& copy = tensors_.at(head + ".weight");
  if (original.type == copy.type && copy.type != "U32" && !is_copy(original, copy)) {
    fail(
        "{}: tensor {} differs from {}, though config.json ties them. To use it, set "
        "tie_word_embeddings to false",
        copy.file, copy.name, original.name);
  }
  for (const char* part : {".weight", ".scales", ".biases"}) {
    if (const auto found = tensors_.find(head + part); found != tensors_.end()) {
      used_.insert(&found->second);
    }
  }
}

std::vector<float> FileWeights::vector(const VectorRequest& request) {
  const int width = request.convolution_width;
  if (width == 0) {
    std::vector<float> values = read_floats(request.tensor, {request.size});
    if (request.tensor.ends_with("norm.weight") && !request.is_centred) {
      check_written(tensors_.at(request.tensor), request.role);
    }
    return values;
  }
  const TensorShape by_mlx{request.size / width, width, 1};
  const auto found = tensors_.find(request.tensor);
  const bool converted = found != tensors_.end() && found->second.shape == by_mlx;
  return read_floats(request.tensor, converted ? by_mlx : TensorShape{by_mlx[0], 1, width});
}

void FileWeights::skip(const std::string& module) {
  const std::string prefix = module + ".";
  for (auto at = tensors_.lower_bound(prefix);
       at != tensors_.end() && at->first.starts_with(prefix); ++at) {
    used_.insert(&at->second);
  }
}

void FileWeights::check_all_used() const {
  for (const auto& [name, tensor] : tensors_) {
    if (!used_.contains(&tensor)) {
      reject_mismatch("{}: tensor {} has no place in the model that config.json describes",
                      tensor.file, name);
    }
  }
}

Linear FileWeights::read_whole(const LinearRequest& request, const std::string& module) {
  const MatrixShape& shape = request.shape;
  const TensorShape rows =
      request.stacked() ? TensorShape{shape.experts, shape.rows} : TensorShape{shape.rows};
  const Module stored = read_module(module, module, rows, shape.columns);
  return {stored_matrix(request.name(), shape, stored.format, {stored.rows}, {shape.rows}),
          request.biased ? read_floats(module + ".bias", rows) : std::vector<float>{}};
}

Linear FileWeights::read_per_expert(const LinearRequest& request, const ModulePerExpert& layout) {
  const MatrixShape& shape = request.shape;
  Format format;
  std::vector<StoredRows> arrays;
  std::vector<float> bias;
  for (int expert = 0; expert < shape.experts; ++expert) {
    const std::string module =
        fmt::format("{}{}.{}.{}", request.scope, layout.list, expert, layout.projection);
    const std::string entry = quantization_.overrides(module) ? module : request.name();
    const Module stored = read_module(module, entry, {shape.rows}, shape.columns);
    if (expert > 0 && stored.format != format) {
      fail("{}: {} is not stored in the same format and type as the experts before it",
           tensors_.at(module + ".weight").file, module);
    }
    format = stored.format;
    arrays.push_back(stored.rows);
    if (request.biased) {
      const std::vector<float> own = read_floats(module + ".bias", {shape.rows});
      bias.insert(bias.end(), own.begin(), own.end());
    }
  }
  return {stored_matrix(request.name(), shape, format, std::move(arrays), {shape.rows}), bias};
}

Linear FileWeights::read_fused(const LinearRequest& request, const FusedStack& layout) {
  const MatrixShape& shape = request.shape;
  const std::string name = request.scope + layout.tensor;
  const RowSelection selection = select_rows(layout.share, shape.rows);
  const TensorShape rows{shape.experts, selection.stored_rows};
  Linear result;
  if (const auto found = tensors_.find(name + "_blocks"); found != tensors_.end()) {
    const Format format = Format::mxfp4();
    check_fits(format, shape.columns, found->second);
    const TensorShape groups = extended(rows, shape.columns / format.group);
    const Tensor& blocks = take(found->first, extended(groups, format.code_bytes(format.group)));
    const StoredRows stored{data_of(blocks, "U8"),
                            byte_scales_of(take(name + "_scales", groups), format)};
    result.weight = stored_matrix(request.name(), shape, format, {stored}, selection);
  } else if (layout.transposed) {
    const Tensor& floats = take(name, {shape.experts, shape.columns, selection.stored_rows});
    result.weight =
        transposed_matrix(request.name(), shape, float_type(floats), floats.data, selection);
  } else {
    const Tensor& floats = take(name, extended(rows, shape.columns));
    result.weight = stored_matrix(request.name(), shape, Format::floats(float_type(floats)),
                                  {StoredRows{floats.data}}, selection);
  }
  if (request.biased) {
    const std::vector<float> stored = read_floats(name + "_bias", rows);
    for (int expert = 0; expert < shape.experts; ++expert) {
      for (int row = 0; row < shape.rows; ++row) {
        result.bias.push_back(stored[selection.index(expert, row)]);
      }
    }
  }
  return result;
}

FileWeights::Module FileWeights::read_module(const std::string& module, const std::string& entry,
                                             const TensorShape& rows, int columns) {
  // Packed words without scales are reported as missing scales, not as floats of a wrong shape.
  const auto found = tensors_.find(module + ".weight");
  if (found == tensors_.end() ||
      (found->second.type != "U32" && !tensors_.contains(module + ".scales"))) {
    const Tensor& weight = take(module + ".weight", extended(rows, columns));
    quantization_.expect_floats(entry);
    return {Format::floats(float_type(weight)), {weight.data}};
  }
  Format format = quantization_.format_of(entry);
  check_fits(format, columns, found->second);
  const std::string reason = " in " + format_name(format);
  const TensorShape groups = extended(rows, columns / format.group);
  const auto codes =
      data_of(take(found->first, extended(rows, format.code_bytes(columns) / 4), reason), "U32");
  const Tensor& scales = take(module + ".scales", groups, reason);
  if (format.has_byte_scales()) {
    if (const auto whole = tensors_.find(module + ".global_scale"); whole != tensors_.end()) {
      fail("{}: tensor {} is a whole-tensor scale, which is not supported", whole->second.file,
           whole->first);
    }
    return {format, {codes, byte_scales_of(scales, format)}};
  }
  format.type = float_type(scales);
  const Tensor& biases = take(module + ".biases", groups, reason);
  return {format, {codes, scales.data, data_of(biases, scales.type)}};
}

std::vector<float> FileWeights::read_floats(const std::string& name, const TensorShape& shape) {
  const Tensor& tensor = take(name, shape);
  const FloatType type = float_type(tensor);
  std::vector<float> values(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{}));
  std::vector<std::uint8_t> bytes(tensor.data.size());
  tensor.data.read(0, tensor.data.size(), bytes.data());
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = read_float(type, bytes.data(), i);
  }
  return values;
}

const Tensor& FileWeights::take(const std::string& name, const TensorShape& shape,
                                std::string_view reason) {
  const auto found = tensors_.find(name);
  if (found == tensors_.end()) {
    reject_mismatch("{}: config.json calls for tensor {}, which no safetensors file there has",
                    folder_, name);
  }
  const Tensor& tensor = found->second;
  if (tensor.shape != shape) {
    reject_mismatch("{}: tensor {} has shape [{}], but config.json calls for [{}]{}", tensor.file,
                    name, fmt::join(tensor.shape, ", "), fmt::join(shape, ", "), reason);
  }
  used_.insert(&tensor);
  taken_.push_back(&tensor);
  return tensor;
}

}  // namespace moerun
