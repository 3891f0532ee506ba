#include "checkpoint/format.h"

#include <utility>

#include "base/fail.h"

namespace moerun {

RowBuffers Format::lay_out(std::uint8_t* memory, std::int64_t rows, std::int64_t columns) const {
  const auto take = [&](std::int64_t bytes_of_row) {
    return std::exchange(memory, memory + round_up<std::int64_t>(rows * bytes_of_row, 16));
  };
  return {take(code_bytes(columns)), take(scale_bytes(columns)), take(bias_bytes(columns)),
          take(header_bytes(columns)), memory};
}

std::string format_name(const Format& format) {
  switch (format.encoding) {
    case Encoding::centred:
      if (format == Format::centred(format.bits)) {
        return fmt::format("Q{}_0", format.bits);
      }
      [[fallthrough]];
    case Encoding::zero_point:
      return fmt::format("int{}g{}", format.bits, format.group);
    case Encoding::table:
      return "IQ4_NL";
    case Encoding::fp8:
      return "fp8";
    case Encoding::nested_affine:
    case Encoding::nested_centred:
      return fmt::format("Q{}_K", format.bits);
    case Encoding::nested_table:
      return "IQ4_XS";
    case Encoding::iq2_xs:
      return "IQ2_XS";
    case Encoding::iq3_xxs:
      return "IQ3_XXS";
    case Encoding::iq3_s:
      return "IQ3_S";
    case Encoding::mxfp4:
      return "mxfp4";
    case Encoding::mxfp8:
      return "mxfp8";
    case Encoding::nvfp4:
      return "nvfp4";
    case Encoding::affine:
      return format.group == Format::affine(format.bits).group
                 ? fmt::format("q{}", format.bits)
                 : fmt::format("q{}g{}", format.bits, format.group);
    case Encoding::floats:
      break;
  }
  return format.type == FloatType::bf16 ? "bf16" : fmt::format("f{}", format.bits);
}

std::vector<Format> quantized_formats() {
  std::vector<Format> formats;
  for (const int group : {64, 32, 128}) {
    for (const int bits : {2, 3, 4, 5, 6, 8}) {
      formats.push_back(Format::affine(bits, group));
    }
  }
  formats.insert(formats.end(), {Format::mxfp4(), Format::mxfp8(), Format::nvfp4()});
  return formats;
}

std::string quantized_format_names() {
  return "q2, q3, q4, q5, q6, q8 (groups of 64; or as q4g32, q4g128), mxfp4, mxfp8, nvfp4";
}

Format parse_format(std::string_view name) {
  for (const Format& format : quantized_formats()) {
    if (name == format_name(format) || (format.encoding == Encoding::affine &&
                                        name == fmt::format("q{}g{}", format.bits, format.group))) {
      return format;
    }
  }
  fail("unknown format '{}': choose from {}", name, quantized_format_names());
}

}  // namespace moerun
