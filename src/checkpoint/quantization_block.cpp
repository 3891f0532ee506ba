#include "checkpoint/quantization_block.h"

#include <algorithm>
#include <array>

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
    } else if (section.get<std::string>("quant_method") == "mxfp4") {
      mxfp4_ = true;
    } else {
      section.reject("quant_method",
                     "only mxfp4 and MLX's formats are supported. Use the unquantized "
                     "checkpoint, with --quantize q4, or an MLX conversion");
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
