#include "checkpoint/quantization.h"

#include "base/fail.h"

namespace moerun {
namespace {

constexpr std::string_view kRecipe = "q4m";

}  // namespace

std::string Quantization::name() const {
  return other == feed_forward ? format_name(other) : std::string(kRecipe);
}

// The figures are those of benchmarks/checks.md.
std::string Quantization::warning() const {
  if (feed_forward.bits >= 4) {
    return "";
  }
  return fmt::format("warning: {} {}. q4m raises it by 4%", name(),
                     feed_forward.bits == 3
                         ? "loses much: it nearly triples the perplexity of Granite 3.1 1B"
                         : "can leave a model useless: it raises the perplexity of Granite 3.1 1B "
                           "thousands of times");
}

Quantization parse_quantization(std::string_view name) {
  try {
    return name == kRecipe ? Quantization::q4m() : parse_format(name);
  } catch (const Error&) {
    fail("unknown format '{}': choose from {}", name, quantization_names());
  }
}

std::string quantization_names() {
  return fmt::format("{}, {}", kRecipe, quantized_format_names());
}

}  // namespace moerun
