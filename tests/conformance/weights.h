// Matrices, in any format, whose contents a test controls.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "model/description.h"

namespace moerun::conformance {

// Every encoding and type of float. Each affine width comes with each group and each type of scale.
std::vector<Format> all_formats();

// Like format_name, with the type of the scales.
std::string describe(const Format& format);

// Uniform, with a mean of zero.
std::vector<float> random_values(std::int64_t count, float deviation, std::uint64_t seed);

// Keeps the magnitude of what it multiplies.
MatrixPtr random_matrix(MatrixShape shape, Format format, std::uint64_t seed);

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
