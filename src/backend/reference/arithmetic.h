// The arithmetic that the model's blocks are made of, in plain f32. Each token's result depends on
// that token's inputs alone, bit for bit.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "base/thread_pool.h"
#include "model/description.h"

namespace moerun::reference {

// One vector for each token.
using Vectors = std::vector<std::vector<float>>;

// Of a vector that is made of parts of one size, such as heads.
inline std::span<float> part(std::span<float> whole, std::size_t index, std::size_t size) {
  return whole.subspan(index * size, size);
}

float sigmoid(float x);
float silu(float x);
float curve_at(Curve curve, float x, float sharpness = 1);
float dot(std::span<const float> a, std::span<const float> b);

// sum += weight * addend
void add_scaled(std::span<float> sum, float weight, std::span<const float> addend);
void add_rows(Vectors& sums, float weight, const Vectors& addends);

void scale(std::span<float> x, float factor);
void multiply(std::span<float> x, std::span<const float> factors);

// If x is longer than the gain, each part of that size is normed in turn.
void normalize(const Norm& norm, std::span<float> x);
Vectors normalized(const Norm& norm, Vectors x);
void rotate(const Rope& rope, int position, std::span<float> head);
void softmax(std::span<float> logits);

Vectors project(ThreadPool& pool, const Linear& linear, const Vectors& x, int expert = 0);

}  // namespace moerun::reference
