// Checkpoints that tests write for themselves.
#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "base/scratch_folder.h"
#include "checkpoint/matrix.h"
#include "checkpoint/safetensors.h"

namespace moerun::fixtures {

struct TestTensor {
  std::string type;
  TensorShape shape;
  std::string bytes;
};

using TestTensors = std::map<std::string, TestTensor>;

template <class T>
TestTensor tensor_of(std::string type, TensorShape shape, const std::vector<T>& values) {
  return {std::move(type), std::move(shape),
          std::string(reinterpret_cast<const char*>(values.data()), values.size() * sizeof(T))};
}

// F32 values first, first + 1, and so on.
TestTensor counting(TensorShape shape, float first = 0);

// A file with that header and data. The data starts at an odd offset.
std::string safetensors_file(std::string header, std::string_view data);
std::string safetensors_file(const TestTensors& tensors);

// All the values of one expert.
std::vector<float> values_of(const Matrix& matrix, int expert = 0);

// Whether the action throws an Error whose message holds every part.
::testing::AssertionResult fails_with(const std::function<void()>& action,
                                      std::initializer_list<std::string_view> parts);

}  // namespace moerun::fixtures
