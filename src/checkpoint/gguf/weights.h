#pragma once

#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "checkpoint/gguf/architectures.h"
#include "checkpoint/gguf/block_matrix.h"
#include "checkpoint/gguf/file.h"
#include "checkpoint/gguf/tensor_names.h"
#include "checkpoint/weight_source.h"

namespace moerun::gguf {

// Serves a GGUF file's tensors by MLX's names, with the converter's changes undone.
class Weights final : public WeightSource {
 public:
  // Both must outlive it.
  Weights(const File& file, const Translation& translation);

  Linear linear(const LinearRequest& request) override;
  std::vector<float> vector(const VectorRequest& request) override;
  std::vector<std::int64_t> integers(const IntegerRequest& request) override;
  [[nodiscard]] StoredOrder order() const override;

  // Throws an Error if a tensor, or some of its rows, has no place in the model.
  void check_all_used() const;

 private:
  struct Found {
    const Tensor* tensor = nullptr;
    Place place;
  };

  // The first of the module's places that has a tensor with one of the endings.
  [[nodiscard]] Found find(std::string_view module, bool is_stack,
                           std::initializer_list<const char*> endings) const;
  BlockRows take_rows(const Found& found, const LinearRequest& request, bool is_bias);
  std::vector<float> take_values(const Tensor& tensor, std::int64_t count);
  [[nodiscard]] bool is_for_another_part(std::string_view name) const;

  const File& file_;
  const Translation& translation_;
  std::map<const Tensor*, std::int64_t> used_values_;
};

}  // namespace moerun::gguf
