#include "checkpoint/makers_formats.h"

#include <fmt/format.h>

#include <algorithm>
#include <initializer_list>
#include <optional>

#include "checkpoint/row_readers.h"

namespace moerun {
namespace {

using Part = TransposedArray::Part;

bool holds_exponents(const Tensor& scales) {
  return scales.type == "U8" || scales.type == "F8_E8M0";
}

// Null if there is none of them.
const Tensor* take_any(TensorTable& tensors, const std::string& stem,
                       std::initializer_list<const char*> endings) {
  for (const char* ending : endings) {
    if (tensors.find(stem + ending) != nullptr) {
      return &tensors.take(stem + ending);
    }
  }
  return nullptr;
}

// Reads one matrix's tensors.
class ModuleReader {
 public:
  ModuleReader(TensorTable& tensors, const MakersScheme& scheme, std::string module, int rows,
               int columns)
      : tensors_(tensors),
        scheme_(scheme),
        module_(std::move(module)),
        rows_(rows),
        columns_(columns) {}

  MatrixPtr read() {
    if (has(".qweight")) {
      return scheme_.is_awq ? read_awq() : read_gptq();
    }
    if (const Tensor* packed = tensors_.find(module_ + ".weight_packed")) {
      return packed->type == "U8" ? read_fp4(".weight_packed") : read_packed_integers();
    }
    const Tensor* const weight = tensors_.find(module_ + ".weight");
    if (weight == nullptr || !(has(".weight_scale") || has(".weight_scale_inv"))) {
      return nullptr;
    }
    if (weight->type == "U8") {
      return read_fp4(".weight");
    }
    take(".weight", {rows_, columns_});
    const Tensor& scales = *take_any(tensors_, module_, {".weight_scale_inv", ".weight_scale"});
    if (weight->type == "I8") {
      return integers(8, with_added(plain_rows(weight->data, columns_), 128), scales, false);
    }
    tensors_.skip(module_ + ".weight_zero_point");  // Floats have none, but some savers write it.
    return fp8(*weight, scales, 0, rows_);
  }

  // `count` of the rows, from `first` on.
  [[nodiscard]] MatrixPtr fp8(const Tensor& weight, const Tensor& scales, int first,
                              int count) const {
    const BlockShape block = block_of(scales);
    const std::int64_t stored_columns = ceil_div<std::int64_t>(columns_, block.columns);
    RowParts parts{plain_rows(data_of(weight, "F8_E4M3"), columns_)};
    Format format = Format::mxfp8();
    if (holds_exponents(scales) && block.rows == 1 && block.columns == format.group) {
      check_fits(format, columns_, weight);
      parts.scales = plain_rows(scales.data, stored_columns);
    } else {
      format = Format::fp8(group_within(block, scales));
      const auto type = holds_exponents(scales) ? std::nullopt : std::optional(float_type(scales));
      const RowReader stored =
          plain_rows(scales.data, stored_columns * (type ? bytes_of(*type) : 1));
      parts.scales = spread(as_f32(stored, type), sizeof(float), block, format);
    }
    return matrix_of_parts(module_, {1, count, columns_}, format, std::move(parts), first);
  }

 private:
  [[nodiscard]] bool has(const char* part) const {
    return tensors_.find(module_ + part) != nullptr;
  }

  const Tensor& take(const char* part, const TensorShape& shape) {
    return tensors_.take(module_ + part, shape);
  }

  [[nodiscard]] MatrixPtr matrix(Format format, RowParts parts) const {
    return matrix_of_parts(module_, {1, rows_, columns_}, format, std::move(parts));
  }

  [[nodiscard]] RowReader spread(RowReader values, int bytes, BlockShape block,
                                 const Format& format) const {
    return spread_blocks(std::move(values), bytes, block, format.group, columns_);
  }

  // The size of `count` blocks that cover `size`. The last is partial only at the declared size.
  [[nodiscard]] std::int64_t extent(const Tensor& scales, std::int64_t size, std::int64_t count,
                                    std::int64_t declared) const {
    if (count > 1 && ceil_div(size, declared) == count) {
      return declared;
    }
    if (count < 1 || size % count != 0) {
      reject_mismatch("{}: tensor {} has shape [{}], which is no set of blocks of [{}, {}]",
                      scales.file, scales.name, fmt::join(scales.shape, ", "), rows_, columns_);
    }
    return size / count;
  }

  // One scale may serve the whole tensor, a row, a group in a row, or a block.
  [[nodiscard]] BlockShape block_of(const Tensor& scales) const {
    const std::int64_t across = scales.shape.size() < 2 ? 1 : scales.shape.back();
    const std::int64_t down = across == 0 ? 0 : value_count(scales.shape) / across;
    return {extent(scales, rows_, down, scheme_.block_rows),
            extent(scales, columns_, across, scheme_.block_columns)};
  }

  // The widest of our groups that lies within the blocks.
  [[nodiscard]] int group_within(BlockShape block, const Tensor& scales) const {
    for (const int group : {128, 64, 32}) {
      if (block.columns % group == 0 && columns_ % group == 0) {
        return group;
      }
    }
    fail("{}: tensor {} has a scale for each {} of {} columns, and both must be multiples of 32",
         scales.file, scales.name, block.columns, columns_);
  }

  // From the words that `values` codes take.
  static int bits_of_codes(const Tensor& codes, std::int64_t words, std::int64_t values) {
    for (const int bits : {4, 8}) {
      if (words * 32 == values * bits) {
        return bits;
      }
    }
    reject_mismatch("{}: tensor {} has shape [{}], which holds codes of neither 4 nor 8 bits",
                    codes.file, codes.name, fmt::join(codes.shape, ", "));
  }

  float take_number(const char* part) {
    const Tensor& tensor = tensors_.take(module_ + part);
    return tensors_.take_floats(tensor.name, TensorShape(tensor.shape.size(), 1))[0];
  }

  // Quantizers that order columns by their activations leave a group's columns scattered.
  void require_groups_in_order(const char* part, std::int64_t group) {
    if (!has(part)) {
      return;
    }
    const Tensor& tensor = take(part, {columns_});
    std::vector<std::int32_t> groups(columns_);
    data_of(tensor, "I32").read(0, tensor.data.size(), groups.data());
    for (int column = 0; column < columns_; ++column) {
      if (groups[column] != column / group && groups[column] != -1) {
        fail(
            "{}: tensor {} permutes the columns (desc_act, or actorder by group), which is not "
            "supported. Use a checkpoint without that",
            tensor.file, tensor.name);
      }
    }
  }

  // NVFP4, or MXFP4 where it has no scale for the whole tensor.
  MatrixPtr read_fp4(const char* codes) {
    const bool divides = has(".weight_global_scale");
    const Format format =
        divides || has(".weight_scale_2") ? Format::nvfp4().with_row_scales() : Format::mxfp4();
    const Tensor& packed = take(codes, {rows_, columns_ / 2});
    check_fits(format, columns_, packed);
    const Tensor& scales = take(".weight_scale", {rows_, columns_ / format.group});
    RowParts parts{plain_rows(packed.data, columns_ / 2),
                   plain_rows(byte_scales_of(scales, format), columns_ / format.group)};
    if (format.has_row_scales) {
      parts.row_scales = constant_rows(divides ? 1 / take_number(".weight_global_scale")
                                               : take_number(".weight_scale_2"));
    }
    return matrix(format, std::move(parts));
  }

  MatrixPtr read_packed_integers() {
    const Tensor& packed = tensors_.take(module_ + ".weight_packed");
    const int bits = bits_of_codes(packed, value_count(packed.shape) / rows_, columns_);
    take(".weight_packed", {rows_, columns_ * bits / 32});
    return integers(bits, plain_rows(data_of(packed, "I32"), columns_ * bits / 8),
                    tensors_.take(module_ + ".weight_scale"), true);
  }

  // compressed-tensors' signed integers. Packing adds the centre to codes and zero points alike.
  MatrixPtr integers(int bits, RowReader codes, const Tensor& scales, bool is_packed) {
    const BlockShape block = block_of(scales);
    const std::int64_t groups = ceil_div<std::int64_t>(columns_, block.columns);
    const FloatType type = float_type(scales);
    require_groups_in_order(".weight_g_idx", block.columns);
    Format format = Format::centred(bits, group_within(block, scales), type);
    RowParts parts{std::move(codes), spread(plain_rows(scales.data, groups * bytes_of(type)),
                                            bytes_of(type), block, format)};
    if (const Tensor* zeros = tensors_.find(module_ + ".weight_zero_point")) {
      format = Format::zero_point(bits, format.group, type);
      if (is_packed && zeros->type == "I32" && block.rows == 1) {
        take(".weight_zero_point", {ceil_div(rows_ * bits, 32), groups});
        parts.biases =
            unpacked_rows(plain_rows(zeros->data, 4 * groups), bits, RowOrder::low_first, 8);
      } else {
        take(".weight_zero_point", scales.shape);
        parts.biases = with_added(plain_rows(data_of(*zeros, "I8"), groups), 1 << (bits - 1));
      }
      parts.biases = spread(std::move(parts.biases), 1, block, format);
    }
    return matrix(format, std::move(parts));
  }

  // [inputs / codes a word, outputs]: a row's words are its stream of codes.
  MatrixPtr read_gptq() {
    const Tensor& packed = tensors_.take(module_ + ".qweight");
    const int bits = bits_of_codes(packed, value_count(packed.shape) / rows_, columns_);
    const int words = columns_ * bits / 32;
    take(".qweight", {words, rows_});
    return by_inputs(bits, transposed_rows(data_of(packed, "I32"), 4, rows_, words, Part::codes),
                     RowOrder::low_first, scheme_.zeros_are_less_one ? 1 : 0);
  }

  // [inputs, outputs / 8]
  MatrixPtr read_awq() {
    const Tensor& packed = take(".qweight", {columns_, ceil_div(rows_, 8)});
    const RowReader words =
        transposed_rows(data_of(packed, "I32"), 4, packed.shape[1], columns_, Part::codes);
    return by_inputs(4, unpacked_rows(words, 4, RowOrder::awq, 4), RowOrder::awq, 0);
  }

  // Scales are [groups, outputs], and so are zero points, with several outputs in a word.
  MatrixPtr by_inputs(int bits, RowReader codes, RowOrder order, int zero_offset) {
    const Tensor& scales = tensors_.take(module_ + ".scales");
    const std::int64_t groups = value_count(scales.shape) / rows_;
    take(".scales", {groups, rows_});
    const BlockShape block{1, extent(scales, columns_, groups, scheme_.block_columns)};
    const Tensor& zeros = take(".qzeros", {groups, ceil_div(rows_ * bits, 32)});
    require_groups_in_order(".g_idx", block.columns);
    const Format format = Format::zero_point(bits, group_within(block, scales), float_type(scales));
    const int bytes = bytes_of(format.type);
    const RowReader zero_words =
        transposed_rows(data_of(zeros, "I32"), 4, zeros.shape[1], groups, Part::biases);
    return matrix(format,
                  {std::move(codes),
                   spread(transposed_rows(scales.data, bytes, rows_, groups, Part::scales), bytes,
                          block, format),
                   spread(with_added(unpacked_rows(zero_words, bits, order, 8), zero_offset), 1,
                          block, format)});
  }

  TensorTable& tensors_;
  const MakersScheme& scheme_;
  std::string module_;
  int rows_;
  int columns_;
};

// One expert's part of a tensor whose first dimension is the experts.
Tensor slice(Tensor stack, int expert, int experts) {
  if (stack.shape.empty() || stack.shape[0] != experts) {
    reject_mismatch("{}: tensor {} has shape [{}], but config.json calls for {} experts",
                    stack.file, stack.name, fmt::join(stack.shape, ", "), experts);
  }
  const std::int64_t bytes = stack.data.size() / experts;
  stack.shape.erase(stack.shape.begin());
  stack.data = stack.data.part(expert * bytes, bytes);
  return stack;
}

}  // namespace

bool has_matrix(const TensorTable& tensors, const std::string& module) {
  return std::ranges::any_of(std::initializer_list{".weight", ".weight_packed", ".qweight"},
                             [&](const char* part) { return tensors.find(module + part); });
}

MatrixPtr read_makers_module(TensorTable& tensors, const MakersScheme& scheme,
                             const std::string& module, int rows, int columns) {
  MatrixPtr matrix = ModuleReader(tensors, scheme, module, rows, columns).read();
  if (matrix != nullptr) {
    tensors.skip(module + ".weight_shape");
  }
  return matrix;
}

MatrixPtr read_fp8(TensorTable& tensors, const std::string& module, const std::string& scales,
                   MatrixShape shape) {
  const Tensor& weight = tensors.take(module + ".weight", {shape.rows, shape.columns});
  return ModuleReader(tensors, {}, module, shape.rows, shape.columns)
      .fp8(weight, tensors.take(scales), 0, shape.rows);
}

std::vector<MatrixPtr> read_fp8_stack(TensorTable& tensors, const MakersScheme& scheme,
                                      const std::string& name, MatrixShape shape,
                                      RowSelection rows) {
  const Tensor* const scales = take_any(tensors, name, {"_scale_inv", "_scale"});
  if (scales == nullptr) {
    return {};
  }
  const Tensor& stack = tensors.take(name, {shape.experts, rows.stored_rows, shape.columns});
  const ModuleReader reader(tensors, scheme, name, static_cast<int>(rows.stored_rows),
                            shape.columns);
  std::vector<MatrixPtr> experts;
  experts.reserve(shape.experts);
  for (int expert = 0; expert < shape.experts; ++expert) {
    experts.push_back(reader.fp8(slice(stack, expert, shape.experts),
                                 slice(*scales, expert, shape.experts), rows.first, shape.rows));
  }
  return experts;
}

}  // namespace moerun
