#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "runner/runner.h"

namespace moerun::cli {

// Shows on standard error how far some work has got, once it has proved long. A terminal gets one
// line that is drawn over and at last erased, and anything else a line now and then.
class Meter {
 public:
  explicit Meter(std::string label);
  ~Meter() { erase(); }
  Meter(const Meter&) = delete;
  Meter& operator=(const Meter&) = delete;

  void show(std::int64_t done, std::int64_t total);
  void erase();

 private:
  using Clock = std::chrono::steady_clock;

  std::string label_;
  bool is_terminal_;
  Clock::time_point due_;
  std::size_t drawn_ = 0;  // Columns.
};

// Runner::load, with a meter.
void load_with_meter(Runner& runner, const Demand& demand);

}  // namespace moerun::cli
