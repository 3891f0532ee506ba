// Signs of a broken download. Some downloaders give a file its full size first and then fill in
// pieces, so an unfinished one has runs of zeros.
#pragma once

#include <fmt/core.h>

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>

#include "base/fail.h"
#include "checkpoint/tensor.h"
#include "checkpoint/weight_source.h"

namespace moerun {

template <class... Args>
[[noreturn]] void refuse_damaged(const std::string& file, fmt::format_string<Args...> fault,
                                 Args&&... args) {
  fail("{} {}. Download it again", file, fmt::format(fault, std::forward<Args>(args)...));
}

// All the tensors of one file.
class FileData : public std::enable_shared_from_this<FileData> {
 public:
  // Throws an Error if the data ends in more zeros than a model has.
  FileData(const std::string& file, StoredBytes data);

  // Gives the tensor its bytes.
  void place(Tensor& tensor, std::int64_t offset, std::int64_t bytes);

  // Throws an Error that names the tensor, unless the zeros at that offset of it look meant.
  void check_zeros(const Tensor& tensor, std::int64_t offset);

 private:
  [[nodiscard]] bool cuts_values(std::int64_t offset, std::int64_t values_start) const;

  StoredBytes data_;
  std::set<std::int64_t> edges_;                     // Where tensors start and end.
  std::map<std::int64_t, std::int64_t> meant_runs_;  // Their starts, by their ends.
};

// Throws an Error if a hole covers more of the tensor than its role allows.
void check_written(const Tensor& tensor, Role role);

}  // namespace moerun
