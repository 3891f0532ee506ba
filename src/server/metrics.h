#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "engine/request.h"

namespace moerun::server {

struct Metrics {
  EngineStatistics engine;
  std::map<int, std::int64_t> responses;  // By status.

  // In Prometheus's text format.
  [[nodiscard]] std::string text(int open_requests, int pages) const;
};

}  // namespace moerun::server
