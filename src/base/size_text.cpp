#include "base/size_text.h"

#include <strings.h>

#include <array>
#include <charconv>
#include <utility>

#include "base/fail.h"

namespace moerun {

std::int64_t parse_size(std::string_view text, std::string_view what) {
  constexpr std::array<std::pair<const char*, double>, 4> kUnits{
      {{"GB", 1e9}, {"GiB", 0x1p30}, {"MB", 1e6}, {"MiB", 0x1p20}}};
  constexpr double kMostBytes = 1e18;
  double number = 0;
  const char* end = std::from_chars(text.begin(), text.end(), number).ptr;
  const std::string unit(end + (end != text.end() && *end == ' ' ? 1 : 0), text.end());
  for (const auto& [name, bytes] : kUnits) {
    if (strcasecmp(unit.c_str(), name) == 0 && number * bytes >= 1 && number * bytes < kMostBytes) {
      return static_cast<std::int64_t>(number * bytes);
    }
  }
  fail("{} must be a size in GB, GiB, MB or MiB, such as 10GB, not '{}'", what, text);
}

}  // namespace moerun
