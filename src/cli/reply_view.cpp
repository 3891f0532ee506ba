#include "cli/reply_view.h"

#include <unistd.h>

#include <cstdio>
#include <cstdlib>
#include <utility>

#include "cli/console.h"

namespace moerun::cli {
namespace {

std::string safe_for(int descriptor, std::string_view text) {
  return isatty(descriptor) != 0 ? without_controls(text) : std::string(text);
}

std::string_view variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

bool can_dim() {
  return isatty(STDERR_FILENO) != 0 && variable("NO_COLOR").empty() && variable("TERM") != "dumb";
}

}  // namespace

void ReplyView::show(const std::vector<ReplyEvent>& events) {
  for (const ReplyEvent& event : events) {
    if (event.kind == ReplyEvent::Kind::reasoning) {
      show_reasoning(event.text);
    } else {
      end_reasoning();
      has_reader_ = print(safe_for(STDOUT_FILENO, event.text));
    }
  }
}

void ReplyView::finish() {
  end_reasoning();
  has_reader_ = print("\n");
}

// Each piece ends its own dimming, so a program that is killed leaves none behind.
void ReplyView::show_reasoning(std::string_view text) {
  std::string shown = safe_for(STDERR_FILENO, text);
  if (can_dim()) {
    shown.insert(0, "\x1b[2m").append("\x1b[22m");
  }
  std::fwrite(shown.data(), 1, shown.size(), stderr);
  is_reasoning_ = true;
}

void ReplyView::end_reasoning() {
  if (std::exchange(is_reasoning_, false)) {
    tell("\n");
  }
}

}  // namespace moerun::cli
