// What `quantize` and `pull` share.
#pragma once

#include <filesystem>
#include <string>

#include "checkpoint/conversion.h"
#include "checkpoint/quantization.h"

namespace moerun::cli {

// Writes the folder, with warnings and progress on standard error. From then on, Ctrl-C is an
// Error.
void write_quantized(const Conversion& conversion, const std::string& model, Quantization format,
                     const std::filesystem::path& folder);

}  // namespace moerun::cli
