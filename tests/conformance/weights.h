// Matrices, in any format, whose contents a test controls.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/description.h"

namespace moerun::conformance {

// What GGUF files and makers' checkpoints hold, beyond MLX's formats.
std::vector<Format> file_formats();

// Every encoding and type of float. Each affine width comes with each group and each type of scale.
std::vector<Format> all_formats();

// A multiple of 128, raised to whole spans if the format has them.
int width_for(const Format& format, int least);

// The format itself; or bf16 for a table or a grid, which has no zero to make a selector of.
Format format_of_selectors(const Format& format);

// Like format_name, with what that leaves out.
std::string describe(const Format& format);

// Uniform, with a mean of zero.
std::vector<float> random_values(std::int64_t count, float deviation, std::uint64_t seed);

// Keeps the magnitude of what it multiplies.
MatrixPtr random_matrix(MatrixShape shape, Format format, std::uint64_t seed);

// The same, but all the bytes of row r's codes are r % 256.
MatrixPtr matrix_of_repeated_codes(MatrixShape shape, Format format);

Linear random_linear(MatrixShape shape, Format format, bool biased, std::uint64_t seed);

// Row r copies input (r + shift) % columns.
MatrixPtr selector_matrix(MatrixShape shape, Format format, int shift = 0);

MatrixPtr zero_matrix(MatrixShape shape);

// One f32 matrix of these rows.
MatrixPtr matrix_of(std::vector<float> values, int columns);

// The same, rounded to bf16 beforehand. A GPU keeps floats in that type, and a block's limit has no
// share for a rounding of its input: a router would magnify it.
MatrixPtr embedding_table(std::vector<float> values, int columns);

}  // namespace moerun::conformance
