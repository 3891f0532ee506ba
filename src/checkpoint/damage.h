// Signs of a broken download. Some downloaders give a file its full size first and then fill in
// pieces, so an unfinished one has runs of zeros.
#pragma once

#include <fmt/core.h>

#include <cstdint>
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

// Where the zeros that end a file's data begin. Throws an Error if there are too many for a model.
std::int64_t start_of_zero_tail(const std::string& file, const StoredBytes& data);

// Throws an Error if one run of zeros covers more of the tensor than its role allows.
void check_written(const Tensor& tensor, Role role);

}  // namespace moerun
