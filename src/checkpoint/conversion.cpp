#include "checkpoint/conversion.h"

#include <algorithm>
#include <array>
#include <nlohmann/json.hpp>
#include <system_error>
#include <utility>

#include "base/fail.h"
#include "base/files.h"
#include "checkpoint/new_folder.h"
#include "checkpoint/output_file.h"
#include "checkpoint/quantization_block.h"
#include "checkpoint/stored_matrix.h"

namespace moerun {
namespace {

namespace fs = std::filesystem;

constexpr const char* kTemplateFolder = "additional_chat_templates";
constexpr std::array kCopiedFiles = {
    "LICENSE",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
};

// In bf16, unless that would round a value.
OutputTensor float_tensor(const std::string& name, TensorShape shape,
                          const std::vector<float>& values) {
  std::vector<std::uint16_t> halves(values.size());
  std::ranges::transform(values, halves.begin(), to_bf16);
  const bool exact = std::ranges::equal(values, halves, {}, {}, from_bf16);
  const MatrixShape one_row{1, 1, static_cast<int>(values.size())};
  return {name, std::move(shape),
          exact ? matrix_of_floats(name, one_row, FloatType::bf16, halves.data())
                : matrix_of_floats(name, one_row, FloatType::f32, values.data())};
}

Json entry_of(const Format& format) {
  return {{"group_size", format.group}, {"bits", format.bits}, {"mode", mlx_mode(format)}};
}

void copy_text_files(const fs::path& from, const fs::path& to) {
  std::error_code ignored;
  std::vector<fs::path> names(kCopiedFiles.begin(), kCopiedFiles.end());
  for (const auto& entry : fs::directory_iterator(from / kTemplateFolder, ignored)) {
    fs::create_directory(to / kTemplateFolder, ignored);
    names.push_back(kTemplateFolder / entry.path().filename());
  }
  for (const fs::path& name : names) {
    if (fs::is_regular_file(from / name, ignored)) {
      write_new_file(to / name, read_file(from / name));
    }
  }
}

}  // namespace

Conversion::Conversion(fs::path source, Format format)
    : source_(std::move(source)), format_(format) {}

void Conversion::add(const LinearRequest& request, const Linear& linear, bool newly_quantized) {
  const std::string module = request.name();
  TensorShape shape{request.shape.rows};
  if (request.stacked()) {
    shape.insert(shape.begin(), request.shape.experts);
  }
  if (request.biased) {
    tensors_.push_back(float_tensor(module + ".bias", shape, linear.bias));
  }
  shape.push_back(request.shape.columns);
  tensors_.push_back({module + ".weight", shape, linear.weight});
  const Format& format = linear.weight->format();
  if (format.has_row_scales || (format.encoding != Encoding::floats &&
                                format.encoding != Encoding::affine && !format.has_byte_scales())) {
    fail("{} is quantized already, in {}, which MLX's layout cannot hold. Run it as it is",
         source_.string(), format_name(format));
  }
  quantized_ += newly_quantized ? 1 : 0;
  if (format.encoding == Encoding::floats) {
    unfit_ += request.stays_float ? 0 : 1;
  } else if (format != format_) {
    overrides_[module] = format;
  }
}

void Conversion::add(const VectorRequest& request, const std::vector<float>& values) {
  const int width = request.convolution_width;
  const TensorShape shape =
      width == 0 ? TensorShape{request.size} : TensorShape{request.size / width, width, 1};
  tensors_.push_back(float_tensor(request.tensor, shape, values));
}

void Conversion::add(const IntegerRequest& request, const std::vector<std::int64_t>& values) {
  const MatrixShape words{1, 1, 2 * static_cast<int>(values.size())};
  tensors_.push_back({request.tensor,
                      {std::ssize(values)},
                      matrix_of_floats(request.tensor, words, FloatType::f32, values.data()),
                      "I64"});
}

std::int64_t Conversion::bytes() const {
  std::int64_t total = 0;
  for (const OutputTensor& tensor : tensors_) {
    total += tensor.values->bytes();
  }
  return total;
}

void Conversion::write(const fs::path& target, const WriteProgress& progress) const {
  NewFolder folder(target, bytes());
  copy_text_files(source_, folder.path());
  write_shards(folder.path(), tensors_, progress);
  // Last, so that nothing loads the folder that a killed run leaves.
  write_new_file(folder.path() / "config.json", config_text());
  folder.finish();
}

std::string Conversion::config_text() const {
  Json block = entry_of(format_);
  for (const auto& [module, format] : overrides_) {
    block[module] = entry_of(format);
  }
  Json config = read_json_file(source_ / "config.json");
  // mlx-lm knows a text model only as a part of the whole one.
  constexpr std::string_view kTextPart = "_text";
  if (const auto type = config["model_type"].get<std::string>(); type.ends_with(kTextPart)) {
    config = {{"model_type", type.substr(0, type.size() - kTextPart.size())},
              {"text_config", config}};
  }
  config["quantization"] = block;
  config["quantization_config"] = block;
  return config.dump(2) + "\n";
}

}  // namespace moerun
