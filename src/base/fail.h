#pragma once

#include <fmt/core.h>

#include <utility>

#include "base/error.h"

namespace moerun {

// Throws an Error with a formatted message. nvcc cannot compile fmt, so .cu files throw directly.
template <class... Args>
[[noreturn]] void fail(fmt::format_string<Args...> message, Args&&... args) {
  throw Error(fmt::format(message, std::forward<Args>(args)...));
}

}  // namespace moerun
