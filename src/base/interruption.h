// Lets whoever embeds the engine abandon long work, such as a download or a load.
#pragma once

#include <chrono>
#include <exception>
#include <functional>

namespace moerun {

// Not an Error, so that nothing recovers from it on its way up.
class Interrupted : public std::exception {
 public:
  [[nodiscard]] const char* what() const noexcept override { return "the call was cancelled"; }
};

// While one lives, check_interruption asks it on the thread that made it.
class InterruptionScope {
 public:
  explicit InterruptionScope(std::function<bool()> is_wanted);
  ~InterruptionScope();
  InterruptionScope(const InterruptionScope&) = delete;
  InterruptionScope& operator=(const InterruptionScope&) = delete;

 private:
  std::function<bool()> is_wanted_;
  const std::function<bool()>* outer_;
};

// Throws Interrupted if this thread's innermost scope wants it.
void check_interruption();

// Sleeps, and checks for an interruption meanwhile.
void pause_for(std::chrono::milliseconds length);

}  // namespace moerun
