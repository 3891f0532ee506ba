// What a plan may take of a device, and what a capacity would.
#pragma once

#include <cstdint>
#include <vector>

#include "backend/device.h"

namespace moerun {

// The largest number in the range that fits, or else `low`. If one fits, so do the smaller.
template <class Fits>
int largest_that(const Fits& fits, int low, int high) {
  while (low < high) {
    const int middle = high - (high - low) / 2;
    if (fits(middle)) {
      low = middle;
    } else {
      high = middle - 1;
    }
  }
  return low;
}

// What a plan leaves of the free memory, for the rest of the machine.
enum class Margin : std::uint8_t {
  none,
  tight,  // A sixteenth.
  wide,   // And on a card at least 1 GiB, since a desktop's need varies.
};

class MemoryBudget {
 public:
  MemoryBudget(const Device& device, const ModelDescription& model, Margin margin);

  [[nodiscard]] const Device& device() const { return device_; }
  [[nodiscard]] const ModelDescription& model() const { return model_; }

  // Whether its memory is also that of the machine's other programs.
  [[nodiscard]] bool is_host() const;

  // Of one stage's card, and of all.
  [[nodiscard]] std::int64_t room(int stage) const { return rooms_.at(stage); }
  [[nodiscard]] std::int64_t total() const;

  // On several cards, what the capacity would take if all were as full as the fullest.
  [[nodiscard]] std::int64_t bytes(const Capacity& capacity) const;

  [[nodiscard]] bool fits(const Capacity& capacity) const;

  // For experts that live on the host.
  [[nodiscard]] std::int64_t host_room() const;

 private:
  const Device& device_;
  const ModelDescription& model_;
  Margin margin_;
  std::vector<std::int64_t> rooms_;
};

}  // namespace moerun
