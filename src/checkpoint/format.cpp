#include "checkpoint/format.h"

#include "base/fail.h"

namespace moerun {

std::string format_name(const Format& format) {
  if (format.encoding == Encoding::mxfp4) {
    return "mxfp4";
  }
  if (format.encoding == Encoding::affine) {
    return format.group == Format::affine(format.bits).group
               ? fmt::format("q{}", format.bits)
               : fmt::format("q{}g{}", format.bits, format.group);
  }
  return format.type == FloatType::bf16 ? "bf16" : fmt::format("f{}", format.bits);
}

std::vector<Format> quantized_formats() {
  std::vector<Format> formats;
  for (const int group : {64, 32, 128}) {
    formats.push_back(Format::affine(4, group));
    formats.push_back(Format::affine(8, group));
  }
  formats.push_back(Format::mxfp4());
  return formats;
}

std::string quantized_format_names() {
  std::string names;
  for (const Format& format : quantized_formats()) {
    names += (names.empty() ? "" : ", ") + format_name(format);
  }
  return names;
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
