#include "base/load_progress.h"

#include <utility>

namespace moerun {
namespace {

thread_local LoadProgress* innermost = nullptr;

}  // namespace

LoadProgress::LoadProgress(std::function<void(std::int64_t)> show)
    : show_(std::move(show)), outer_(std::exchange(innermost, this)) {}

LoadProgress::~LoadProgress() {
  innermost = outer_;
}

void LoadProgress::add(std::int64_t bytes) {
  if (innermost != nullptr) {
    innermost->bytes_ += bytes;
    innermost->show_(innermost->bytes_);
  }
}

}  // namespace moerun
