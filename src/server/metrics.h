#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>

#include "engine/request.h"
#include "server/memory_budget.h"

namespace moerun::server {

// Of times in seconds.
class Histogram {
 public:
  void add(std::optional<double> time);
  [[nodiscard]] std::string text(std::string_view name, std::string_view help) const;

 private:
  static constexpr std::array kBounds{0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1,   0.25, 0.5,
                                      1.0,   2.5,    5.0,   10.0, 25.0,  50.0, 100.0, 250.0};

  std::array<std::int64_t, kBounds.size()> counts_{};  // Of the times up to each bound.
  std::int64_t count_ = 0;
  double sum_ = 0;
};

struct Metrics {
  std::map<int, std::int64_t> responses;  // By status.
  Histogram queue_times;
  Histogram first_token_times;
  Histogram times_per_token;

  // In Prometheus's text format.
  [[nodiscard]] std::string text(const EngineStatistics& engine, int open_requests, int pages,
                                 const MemoryBudget& budget) const;
};

}  // namespace moerun::server
