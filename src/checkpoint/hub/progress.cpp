#include "checkpoint/hub/progress.h"

#include <fmt/core.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include <algorithm>
#include <cstdio>
#include <utility>

#include "base/size_text.h"

namespace moerun::hub {
namespace {

constexpr std::chrono::milliseconds kBarInterval(100);
constexpr std::chrono::milliseconds kLineInterval(10'000);

int terminal_columns() {
  winsize size{};
  const bool known = ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col > 0;
  return known ? size.ws_col : 80;
}

}  // namespace

Progress::Progress(std::string label, std::uint64_t done, std::uint64_t total)
    : label_(std::move(label)),
      first_(done),
      done_(done),
      total_(total),
      terminal_(isatty(STDERR_FILENO) != 0) {
  if (terminal_) {
    show();
  }
}

Progress::~Progress() {
  if (terminal_) {
    std::fputc('\n', stderr);
  }
}

void Progress::advance(std::uint64_t bytes) {
  done_ += bytes;
  if (done_ == total_ || Clock::now() - shown_ >= (terminal_ ? kBarInterval : kLineInterval)) {
    show();
  }
}

void Progress::show() {
  shown_ = Clock::now();
  const double seconds = std::chrono::duration<double>(shown_ - started_).count();
  const double rate = static_cast<double>(done_ - first_) / std::max(seconds, 1e-3);
  const double share = total_ == 0 ? 1 : static_cast<double>(done_) / static_cast<double>(total_);
  const std::string figures =
      fmt::format("{:3}% of {:>8} {:>8}/s", static_cast<int>(100 * share), size_text(total_),
                  size_text(static_cast<std::int64_t>(rate)));
  std::string line = fmt::format("{:32} ", label_);
  if (!terminal_) {
    std::fputs((line + figures + '\n').c_str(), stderr);
    return;
  }
  // A line that wraps cannot be drawn over, so it stays short of the last column.
  const int columns = terminal_columns() - 1;
  const int width = std::min(columns - static_cast<int>(line.size() + figures.size()) - 3, 40);
  if (width > 0) {
    line += fmt::format("[{:{}}] ", std::string(static_cast<int>(share * width), '#'), width);
  }
  std::fputs(('\r' + (line + figures).substr(0, columns)).c_str(), stderr);
}

}  // namespace moerun::hub
