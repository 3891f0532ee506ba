#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/quantization.h"
#include "checkpoint/weight_source.h"

namespace moerun {

// Like parse_format, with the formats that only files have: GGUF's types by their names, NVFP4 with
// row scales, fp8, and int4g128 with zero points.
Format parse_synthetic_format(std::string_view name);

// Random weights that depend on their names and shapes alone, sized so that a model made of them
// behaves: every block matters, routing is even, and rounding is not amplified.
class SyntheticWeights final : public WeightSource {
 public:
  // Routers get 8 bits, and a matrix that its format does not fit gets bf16.
  SyntheticWeights(Quantization dense, Quantization experts) : dense_(dense), experts_(experts) {}

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  std::vector<std::int64_t> integers(const IntegerRequest& request) override {
    return request.made_up;
  }

 private:
  void count(const std::string& name, std::int64_t in_vectors, double in_matrices);

  Quantization dense_;
  Quantization experts_;
  std::int64_t vector_values_ = 0;
  double matrix_values_ = 0;
};

// The bias of a random matrix whose results are so many times smaller than its role's usually are.
std::vector<float> synthetic_bias(const Matrix& weight, Role role, float divisor = 1);

}  // namespace moerun
