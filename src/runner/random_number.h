#pragma once

#include <unistd.h>

#include <cstdint>

#include "base/fail.h"

namespace moerun {

// std::random_device would raise the glibc that the library needs from 2.35 to 2.36.
inline std::uint64_t random_number() {
  std::uint64_t number = 0;
  if (getentropy(&number, sizeof number) != 0) {
    fail("the system gives no random numbers");
  }
  return number;
}

}  // namespace moerun
