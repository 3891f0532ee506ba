#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <string>
#include <string_view>

namespace moerun {

// As "17.18 GB" or "751.1 MB".
inline std::string size_text(std::int64_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value >= 1e9) {
    return fmt::format("{:.2f} GB", value / 1e9);
  }
  return value >= 1e6 ? fmt::format("{:.1f} MB", value / 1e6)
                      : fmt::format("{:.1f} kB", value / 1e3);
}

// Reads "10GB", "7.5 GiB", "800MB" or "512MiB", in any case. Throws an Error that names `what`.
std::int64_t parse_size(std::string_view text, std::string_view what);

}  // namespace moerun
