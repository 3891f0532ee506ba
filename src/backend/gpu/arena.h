#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <stdexcept>

#include "base/numeric.h"

namespace moerun::gpu {

// Hands out parts of one allocation. With no memory behind it, it only counts, so the code that
// lays memory out also says how much is needed. Even then no part is null.
class Arena {
 public:
  static constexpr std::int64_t kAlignment = 256;

  Arena() = default;
  Arena(std::uint8_t* base, std::int64_t bytes)
      : base_(reinterpret_cast<std::uintptr_t>(base)), bytes_(bytes) {}

  template <class T>
  T* take(std::int64_t count) {
    const std::uintptr_t part = base_ + used_;
    used_ += round_up<std::int64_t>(count * sizeof(T), kAlignment);
    peak_ = std::max(peak_, used_);
    if (used_ > bytes_) {
      throw std::logic_error("the GPU's memory was planned too small");
    }
    // NOLINTNEXTLINE(performance-no-int-to-ptr): the host never reads it.
    return reinterpret_cast<T*>(part);
  }

  // Gives back all that was taken since `used` returned that.
  void rewind(std::int64_t used) { used_ = used; }

  [[nodiscard]] std::int64_t used() const { return used_; }
  [[nodiscard]] std::int64_t peak() const { return peak_; }

 private:
  std::uintptr_t base_ = kAlignment;
  std::int64_t bytes_ = std::numeric_limits<std::int64_t>::max();
  std::int64_t used_ = 0;
  std::int64_t peak_ = 0;
};

}  // namespace moerun::gpu
