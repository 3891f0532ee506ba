#include "checkpoint/quantization_block.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cctype>

#include "base/fail.h"

namespace moerun {
namespace {

// What an entry leaves out comes from its mode, never from the block's defaults.
Format read_format(const Config& entry) {
  const auto mode = entry.get<std::string>("mode", "affine");
  const std::array defaults{Format::affine(4), Format::mxfp4(), Format::mxfp8(), Format::nvfp4()};
  const auto* const found = std::ranges::find(defaults, mode, mlx_mode);
  if (found == defaults.end()) {
    entry.reject("mode", "only affine, mxfp4, mxfp8 and nvfp4 are supported");
  }
  Format format = *found;
  const auto read_field = [&](std::string_view key, int& field) {
    field = entry.size(key, field);
    if (std::ranges::count(quantized_formats(), format) == 0) {
      entry.reject(key, fmt::format("the supported formats are {}", quantized_format_names()));
    }
  };
  read_field("bits", format.bits);
  read_field("group_size", format.group);
  return format;
}

void read_block_shape(const Config& section, std::string_view key, MakersScheme& scheme) {
  if (!section.has(key)) {
    return;
  }
  const auto shape = section.get<std::vector<int>>(key);
  if (shape.size() != 2 || shape[0] < 1 || shape[1] < 1) {
    section.reject(key, "it must be two sizes");
  }
  scheme.block_rows = shape[0];
  scheme.block_columns = shape[1];
}

// Rejects any other value of a field, in either case.
void allow_words(const Config& section, std::string_view key,
                 std::initializer_list<std::string_view> words) {
  std::string value = section.get<std::string>(key, std::string(*words.begin()));
  std::ranges::transform(value, value.begin(), [](unsigned char c) { return std::tolower(c); });
  if (std::ranges::count(words, value) == 0) {
    section.reject(key, fmt::format("moerun reads only {}. Use the unquantized checkpoint, with "
                                    "--quantize q4m, or a GGUF file",
                                    fmt::join(words, ", ")));
  }
}

MakersScheme read_scheme(const Config& section) {
  allow_words(section, "quant_method",
              {"fp8", "fbgemm_fp8", "modelopt", "compressed-tensors", "awq", "gptq", "mxfp4"});
  const auto method = section.get<std::string>("quant_method");
  MakersScheme scheme{.is_awq = method == "awq"};
  read_block_shape(section, "weight_block_size", scheme);
  if (method == "awq" || method == "gptq") {
    // Other layouts are those of particular kernels.
    const std::string_view layout =
        section.spelling(scheme.is_awq ? "version" : "checkpoint_format", "format");
    if (scheme.is_awq) {
      allow_words(section, layout, {"gemm"});
    } else {
      allow_words(section, layout, {"gptq", "gptq_v2"});
      scheme.zeros_are_less_one = section.get<std::string>(layout, "") != "gptq_v2";
    }
    if (const int group = section.get<int>("group_size", -1); group > 0) {
      scheme.block_columns = group;
    }
  }
  if (section.has_section("config_groups")) {
    const Config groups = section.section("config_groups");
    for (const std::string& name : groups.keys()) {
      if (groups.has_section(name) && groups.section(name).has_section("weights")) {
        read_block_shape(groups.section(name).section("weights"), "block_structure", scheme);
      }
    }
  }
  if (section.has_section("transform_config") && !section.section("transform_config").empty()) {
    section.reject("transform_config", "rotated weights are not supported");
  }
  return scheme;
}

}  // namespace

std::string mlx_mode(const Format& format) {
  return format.encoding == Encoding::affine ? "affine" : format_name(format);
}

QuantizationBlock::QuantizationBlock(const Config& config) : config_(config) {
  constexpr std::string_view kMakers = "quantization_config";
  if (config.has("quantization")) {
    block_ = config.section("quantization");
  } else if (const Config owner = config.has(kMakers) ? config : config.text();
             owner.has(kMakers)) {
    const Config section = owner.section(kMakers);
    if (!section.has("quant_method")) {
      block_ = section;
    } else {
      scheme_ = read_scheme(section);
      mxfp4_ = section.get<std::string>("quant_method") == "mxfp4";
    }
  }
  if (block_) {
    mxfp4_ = block_->get<std::string>("mode", "affine") == "mxfp4";
  }
}

bool QuantizationBlock::overrides(const std::string& module) const {
  return block_ && block_->has(module);
}

Format QuantizationBlock::format_of(const std::string& module) const {
  if (!block_) {
    config_.reject("quantization", fmt::format("the weights have scales for {}", module));
  }
  if (block_->has_section(module)) {
    return read_format(block_->section(module));
  }
  if (!block_->get<bool>(module, true)) {
    block_->reject(module, "the weights have scales for that module");
  }
  return read_format(*block_);
}

void QuantizationBlock::expect_floats(const std::string& module) const {
  if (overrides(module) && (block_->has_section(module) || block_->get<bool>(module))) {
    block_->reject(module, "the weights have no scales for that module");
  }
}

}  // namespace moerun
