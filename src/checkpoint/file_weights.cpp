#include "checkpoint/file_weights.h"

#include <fmt/format.h>

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "checkpoint/damage.h"
#include "checkpoint/makers_formats.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/stored_matrix.h"

namespace moerun {
namespace {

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

// Quantizers give each expert modules of its own, and name them alike in every family.
std::optional<ModulePerExpert> split_by_quantizer(const TensorTable& tensors,
                                                  const LinearRequest& request) {
  const std::string& module = request.module;
  const ModulePerExpert layout{module.substr(0, module.find('.')) + ".experts",
                               module.substr(module.rfind('.') + 1)};
  const std::string first = fmt::format("{}{}.0.{}", request.scope, layout.list, layout.projection);
  return has_matrix(tensors, first) ? std::optional(layout) : std::nullopt;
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
    : quantization_(config), tensors_(folder, open_tensors(folder)) {}

Linear FileWeights::linear(const LinearRequest& request) {
  tensors_.newly_taken();
  Linear result = read_any_layout(request);
  for (const Tensor* tensor : tensors_.newly_taken()) {
    check_written(*tensor, request.role);
  }
  return result;
}

Linear FileWeights::read_any_layout(const LinearRequest& request) {
  const auto* other = std::get_if<OtherModule>(&request.fallback);
  const bool has_other = other != nullptr && has_matrix(tensors_, request.scope + other->module);
  std::string module = request.name();
  if (has_matrix(tensors_, module)) {
    if (has_other && request.role == Role::embedding) {
      skip_tied_copy(module, request.scope + other->module);
    }
  } else if (has_matrix(tensors_, module + ".shard_0")) {
    return read_shards(request);
  } else if (has_other) {
    module = request.scope + other->module;
  } else if (const auto* each = std::get_if<ModulePerExpert>(&request.fallback)) {
    return tensors_.find(request.scope + each->merged.tensor) != nullptr
               ? read_fused(request, each->merged)
               : read_per_expert(request, split_by_quantizer(tensors_, request).value_or(*each));
  } else if (const auto* stack = std::get_if<FusedStack>(&request.fallback)) {
    const std::optional<ModulePerExpert> split = split_by_quantizer(tensors_, request);
    return split ? read_per_expert(request, *split) : read_fused(request, *stack);
  }
  return read_module(request, module, module, request.stacked());
}

// Only floats of one type are compared, since a copy may have been quantized otherwise.
void FileWeights::skip_tied_copy(const std::string& embedding, const std::string& head) {
  const Tensor* const original = tensors_.find(embedding + ".weight");
  const Tensor* const copy = tensors_.find(head + ".weight");
  if (original != nullptr && copy != nullptr && original->type == copy->type &&
      copy->type != "U32" && !is_copy(*original, *copy)) {
    fail(
        "{}: tensor {} differs from {}, though config.json ties them. To use it, set "
        "tie_word_embeddings to false",
        copy->file, copy->name, original->name);
  }
  for (const char* part : {".scales", ".biases", ".qweight", ".qzeros", ".g_idx"}) {
    tensors_.skip(head + part);
  }
  for (auto at = tensors_.all().lower_bound(head + ".weight");
       at != tensors_.all().end() && at->first.starts_with(head + ".weight"); ++at) {
    tensors_.skip(at->first);
  }
}

std::vector<float> FileWeights::vector(const VectorRequest& request) {
  const int width = request.convolution_width;
  if (width == 0) {
    std::vector<float> values = tensors_.take_floats(request.tensor, {request.size});
    if (request.tensor.ends_with("norm.weight") && !request.is_centred) {
      check_written(*tensors_.find(request.tensor), request.role);
    }
    return values;
  }
  const TensorShape by_mlx{request.size / width, width, 1};
  const Tensor* const taps = tensors_.find(request.tensor);
  const bool converted = taps != nullptr && taps->shape == by_mlx;
  return tensors_.take_floats(request.tensor,
                              converted ? by_mlx : TensorShape{by_mlx[0], 1, width});
}

std::vector<std::int64_t> FileWeights::integers(const IntegerRequest& request) {
  std::vector<std::int64_t> values(request.made_up.size());
  const StoredBytes& data = data_of(tensors_.take(request.tensor, {std::ssize(values)}), "I64");
  data.read(0, data.size(), values.data());
  return values;
}

// A huge table's rows are cut into the modules shard_0, shard_1 and so on. In FP8 they share a
// scale.
Linear FileWeights::read_shards(const LinearRequest& request) {
  const Tensor* const scale = tensors_.find(request.name() + ".weight_scale");
  std::vector<MatrixPtr> shards;
  for (int left = request.shape.rows; left > 0; left -= shards.back()->rows()) {
    const std::string module = fmt::format("{}.shard_{}", request.name(), shards.size());
    const Tensor& weight = tensors_.take(module + ".weight");
    LinearRequest part = request;
    part.shape.rows = static_cast<int>(
        std::clamp<std::int64_t>(weight.shape.empty() ? 0 : weight.shape[0], 1, left));
    shards.push_back(scale != nullptr
                         ? read_fp8(tensors_, module, scale->name, part.shape)
                         : read_module(part, module, module, /*is_stack=*/false).weight);
    if (shards.back()->format() != shards.front()->format()) {
      fail("{}: {} is not stored in the same format and type as the shards before it", weight.file,
           module);
    }
  }
  return {joined_rows(request.name(), std::move(shards)), {}};
}

Linear FileWeights::read_per_expert(const LinearRequest& request, const ModulePerExpert& layout) {
  std::vector<MatrixPtr> experts;
  std::vector<float> bias;
  for (int expert = 0; expert < request.shape.experts; ++expert) {
    const std::string module =
        fmt::format("{}{}.{}.{}", request.scope, layout.list, expert, layout.projection);
    const std::string entry = quantization_.overrides(module) ? module : request.name();
    const Linear own = read_module(request, module, entry, /*is_stack=*/false);
    if (expert > 0 && own.weight->format() != experts[0]->format()) {
      fail("{}: {} is not stored in the same format and type as the experts before it",
           tensors_.newly_taken().back()->file, module);
    }
    experts.push_back(own.weight);
    bias.insert(bias.end(), own.bias.begin(), own.bias.end());
  }
  return {stack_of(request.name(), std::move(experts)), bias};
}

Linear FileWeights::read_fused(const LinearRequest& request, const FusedStack& layout) {
  const MatrixShape& shape = request.shape;
  Linear result{read_fused_matrix(request, layout), {}};
  if (request.biased) {
    const RowSelection selection = select_rows(layout.share, shape.rows);
    const std::vector<float> stored = tensors_.take_floats(request.scope + layout.tensor + "_bias",
                                                           {shape.experts, selection.stored_rows});
    for (int expert = 0; expert < shape.experts; ++expert) {
      for (int row = 0; row < shape.rows; ++row) {
        result.bias.push_back(stored[selection.index(expert, row)]);
      }
    }
  }
  return result;
}

MatrixPtr FileWeights::read_fused_matrix(const LinearRequest& request, const FusedStack& layout) {
  const MatrixShape& shape = request.shape;
  const std::string name = request.scope + layout.tensor;
  const RowSelection selection = select_rows(layout.share, shape.rows);
  const TensorShape rows{shape.experts, selection.stored_rows};
  if (const Tensor* blocks = tensors_.find(name + "_blocks")) {
    const Format format = Format::mxfp4();
    check_fits(format, shape.columns, *blocks);
    const TensorShape groups = extended(rows, shape.columns / format.group);
    tensors_.take(blocks->name, extended(groups, format.code_bytes(format.group)));
    const StoredRows stored{data_of(*blocks, "U8"),
                            byte_scales_of(tensors_.take(name + "_scales", groups), format)};
    return stored_matrix(request.name(), shape, format, stored, selection);
  }
  if (layout.transposed) {
    const Tensor& floats =
        tensors_.take(name, {shape.experts, shape.columns, selection.stored_rows});
    return transposed_matrix(request.name(), shape, float_type(floats), floats.data, selection);
  }
  if (std::vector<MatrixPtr> experts =
          read_fp8_stack(tensors_, quantization_.scheme(), name, shape, selection);
      !experts.empty()) {
    return stack_of(request.name(), std::move(experts));
  }
  const Tensor& floats = tensors_.take(name, extended(rows, shape.columns));
  return stored_matrix(request.name(), shape, Format::floats(float_type(floats)), {floats.data},
                       selection);
}

Linear FileWeights::read_module(const LinearRequest& request, const std::string& module,
                                const std::string& entry, bool is_stack) {
  const MatrixShape shape{is_stack ? request.shape.experts : 1, request.shape.rows,
                          request.shape.columns};
  const TensorShape rows =
      is_stack ? TensorShape{shape.experts, shape.rows} : TensorShape{shape.rows};
  Linear result;
  if (!is_stack) {
    result.weight =
        read_makers_module(tensors_, quantization_.scheme(), module, shape.rows, shape.columns);
  }
  if (result.weight == nullptr) {
    result.weight = read_mlx_module(module, entry, shape, rows);
  } else if (!request.biased) {
    skip_bias_of_zeros(module + ".bias", rows);
  }
  if (request.biased) {
    result.bias = tensors_.take_floats(module + ".bias", rows);
  }
  return result;
}

// Older GPTQ tools give every module a bias.
void FileWeights::skip_bias_of_zeros(const std::string& name, const TensorShape& shape) {
  const Tensor* const bias = tensors_.find(name);
  if (bias != nullptr && bias->shape == shape &&
      bias->data.head(bias->data.size()).find_first_not_of('\0') == std::string::npos) {
    tensors_.skip(name);
  }
}

// `.weight`, and `.scales` and `.biases` if it is quantized. `rows` is its shape less the columns.
MatrixPtr FileWeights::read_mlx_module(const std::string& module, const std::string& entry,
                                       MatrixShape shape, const TensorShape& rows) {
  const auto matrix = [&](const Format& format, const StoredRows& stored) {
    return stored_matrix(module, shape, format, stored, {shape.rows});
  };
  // Packed words without scales are reported as missing scales, not as floats of a wrong shape.
  const Tensor* const weight = tensors_.find(module + ".weight");
  if (weight == nullptr ||
      (weight->type != "U32" && tensors_.find(module + ".scales") == nullptr)) {
    const Tensor& floats = tensors_.take(module + ".weight", extended(rows, shape.columns));
    quantization_.expect_floats(entry);
    return matrix(Format::floats(float_type(floats)), {floats.data});
  }
  Format format = quantization_.format_of(entry);
  check_fits(format, shape.columns, *weight);
  const std::string reason = " in " + format_name(format);
  const TensorShape groups = extended(rows, shape.columns / format.group);
  tensors_.take(weight->name, extended(rows, format.code_bytes(shape.columns) / 4), reason);
  const StoredBytes& codes = data_of(*weight, "U32");
  const Tensor& scales = tensors_.take(module + ".scales", groups, reason);
  if (format.has_byte_scales()) {
    if (const Tensor* whole = tensors_.find(module + ".global_scale")) {
      fail("{}: tensor {} is a whole-tensor scale, which is not supported", whole->file,
           whole->name);
    }
    return matrix(format, {codes, byte_scales_of(scales, format)});
  }
  format.type = float_type(scales);
  const Tensor& biases = tensors_.take(module + ".biases", groups, reason);
  return matrix(format, {codes, scales.data, data_of(biases, scales.type)});
}

}  // namespace moerun
