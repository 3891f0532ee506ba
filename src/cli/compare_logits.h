// `compare` for two NumPy files of logits.
#pragma once

#include <string>

namespace moerun::cli {

bool is_npy_file(const std::string& file);

// Prints how far the second file's predictions are from the first's.
void compare_logits(const std::string& first_file, const std::string& second_file);

}  // namespace moerun::cli
