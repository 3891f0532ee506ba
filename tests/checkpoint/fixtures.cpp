#include "checkpoint/fixtures.h"

#include <fmt/format.h>

#include <numeric>

#include "base/error.h"

namespace moerun::fixtures {

TestTensor counting(TensorShape shape, float first) {
  std::vector<float> values(
      std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{}));
  std::iota(values.begin(), values.end(), first);
  return tensor_of("F32", std::move(shape), values);
}

std::string safetensors_file(std::string header, std::string_view data) {
  header.resize(header.size() | 1, ' ');
  return tensor_of<std::uint64_t>("U64", {}, {header.size()}).bytes + header + std::string(data);
}

std::string safetensors_file(const TestTensors& tensors) {
  std::string header = R"({"__metadata__": {"format": "pt"})";
  std::string data;
  for (const auto& [name, tensor] : tensors) {
    header += fmt::format(R"(, "{}": {{"dtype": "{}", "shape": [{}], "data_offsets": [{}, {}]}})",
                          name, tensor.type, fmt::join(tensor.shape, ","), data.size(),
                          data.size() + tensor.bytes.size());
    data += tensor.bytes;
  }
  return safetensors_file(header + "}", data);
}

std::vector<float> values_of(const Matrix& matrix, int expert) {
  std::vector<float> values(static_cast<std::size_t>(matrix.rows()) * matrix.columns());
  matrix.read_values(expert, 0, values);
  return values;
}

::testing::AssertionResult fails_with(const std::function<void()>& action,
                                      std::initializer_list<std::string_view> parts) {
  try {
    action();
  } catch (const Error& error) {
    for (const std::string_view part : parts) {
      if (std::string_view(error.what()).find(part) == std::string_view::npos) {
        return ::testing::AssertionFailure() << '"' << error.what() << "\" lacks: " << part;
      }
    }
    return ::testing::AssertionSuccess();
  }
  return ::testing::AssertionFailure() << "nothing was thrown";
}

}  // namespace moerun::fixtures
