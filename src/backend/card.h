#pragma once

#include <cstdint>
#include <string>

#include "backend/kernel_choice.h"
#include "base/error.h"

namespace moerun {

// A card had less room than it reported. A smaller plan may still load.
class OutOfMemory : public Error {
 public:
  using Error::Error;
};

// One GPU, and what this build's kernels can use of it.
struct Card {
  int ordinal = 0;
  std::string name;
  Tier best_tier = Tier::portable;
  int multiprocessors = 0;
  int shared_bytes = 0;  // The most for a block.
  int l2_bytes = 0;
  bool has_wgmma = false;
  bool has_bulk_copies = false;
  bool shares_host_memory = false;  // As a GB10 does.
  std::int64_t free_bytes = 0;      // When it was found.
};

}  // namespace moerun
