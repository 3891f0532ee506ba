#include "checkpoint/format.h"

#include "base/fail.h"

namespace moerun {

std::string format_name(const Format& format) {
  switch (format.encoding) {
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
