#include "cli/meter.h"

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/load_progress.h"
#include "cli/console.h"
#include "model/facts.h"

namespace moerun::cli {
namespace {

constexpr std::chrono::milliseconds kFirstDrawing(500);
constexpr std::chrono::milliseconds kDrawingInterval(100);
constexpr std::chrono::milliseconds kLineInterval(10'000);

}  // namespace

Meter::Meter(std::string label)
    : label_(std::move(label)),
      is_terminal_(isatty(STDERR_FILENO) != 0),
      due_(Clock::now() + (is_terminal_ ? kFirstDrawing : kLineInterval)) {}

void Meter::show(std::int64_t done, std::int64_t total) {
  if (Clock::now() < due_) {
    return;
  }
  due_ = Clock::now() + (is_terminal_ ? kDrawingInterval : kLineInterval);
  // A tied matrix may be loaded twice.
  const std::int64_t percent =
      std::min<std::int64_t>(100 * done / std::max<std::int64_t>(total, 1), 99);
  const std::string line = fmt::format("{}: {}%", label_, percent);
  if (is_terminal_) {
    std::fputs((line + '\r').c_str(), stderr);
    drawn_ = line.size();
  } else {
    tell(line);
  }
}

void Meter::erase() {
  if (drawn_ > 0) {
    std::fputs((std::string(std::exchange(drawn_, 0), ' ') + '\r').c_str(), stderr);
  }
}

void load_with_meter(Runner& runner, const Demand& demand) {
  Meter meter("loading the weights");
  const std::int64_t total = weight_bytes(runner.setup().model);
  const LoadProgress progress([&](std::int64_t bytes) { meter.show(bytes, total); });
  runner.load(demand);
}

}  // namespace moerun::cli
