#pragma once

#include <stdexcept>

namespace moerun {

// Bad input, or a fault of the machine. The message names the file, tensor or field at fault and
// is shown to the user as it is.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace moerun
