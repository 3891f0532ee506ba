#pragma once

#include <fmt/core.h>

#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

#include "base/fail.h"
#include "checkpoint/format.h"
#include "checkpoint/tensor.h"

namespace moerun {

// The tensors of a folder, and which of them the model has taken.
class TensorTable {
 public:
  TensorTable(std::string folder, Tensors tensors)
      : folder_(std::move(folder)), tensors_(std::move(tensors)) {}

  [[nodiscard]] const Tensors& all() const { return tensors_; }

  // Null if there is none.
  [[nodiscard]] const Tensor* find(std::string_view name) const;

  // These throw an Error if the tensor is missing, or of another shape. `reason` says where the
  // expected shape comes from.
  const Tensor& take(const std::string& name);
  const Tensor& take(const std::string& name, const TensorShape& shape,
                     std::string_view reason = "");
  std::vector<float> take_floats(const std::string& name, const TensorShape& shape);

  // Those that were taken since the last call.
  std::vector<const Tensor*> newly_taken() { return std::exchange(taken_, {}); }

  // The model has no use for this tensor, or those under this module, if there are any.
  void skip(const std::string& name);
  void skip_under(const std::string& module);

  // Throws an Error if a tensor was neither taken nor skipped: the model would be a wrong one.
  void check_all_used() const;

 private:
  std::string folder_;
  Tensors tensors_;
  std::unordered_set<const Tensor*> used_;
  std::vector<const Tensor*> taken_;
};

// For weights that contradict the config.
template <class... Args>
[[noreturn]] void reject_mismatch(fmt::format_string<Args...> fault, Args&&... args) {
  fail("{}. Check that config.json and the weights are of the same model",
       fmt::format(fault, std::forward<Args>(args)...));
}

// These throw an Error for a tensor of another type.
FloatType float_type(const Tensor& tensor);
const StoredBytes& data_of(const Tensor& tensor, std::string_view type);

// Of E4M3 or E8M0 scales, which may also be typed as plain bytes.
const StoredBytes& byte_scales_of(const Tensor& tensor, const Format& format);

// Throws an Error if the format's groups do not divide the tensor's columns.
void check_fits(const Format& format, int columns, const Tensor& tensor);

}  // namespace moerun
