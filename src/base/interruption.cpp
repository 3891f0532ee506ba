#include "base/interruption.h"

#include <algorithm>
#include <thread>
#include <utility>

namespace moerun {
namespace {

thread_local const std::function<bool()>* innermost = nullptr;

}  // namespace

InterruptionScope::InterruptionScope(std::function<bool()> is_wanted)
    : is_wanted_(std::move(is_wanted)), outer_(std::exchange(innermost, &is_wanted_)) {}

InterruptionScope::~InterruptionScope() {
  innermost = outer_;
}

void check_interruption() {
  if (innermost != nullptr && (*innermost)()) {
    throw Interrupted();
  }
}

void pause_for(std::chrono::milliseconds length) {
  constexpr std::chrono::milliseconds kSlice(50);
  for (; length.count() > 0; length -= kSlice) {
    std::this_thread::sleep_for(std::min(length, kSlice));
    check_interruption();
  }
}

}  // namespace moerun
