// Lets a front end follow a backend's loading of the weights.
#pragma once

#include <cstdint>
#include <functional>

namespace moerun {

// While one lives, it is told how many bytes of matrices the thread that made it has loaded.
class LoadProgress {
 public:
  explicit LoadProgress(std::function<void(std::int64_t bytes)> show);
  ~LoadProgress();
  LoadProgress(const LoadProgress&) = delete;
  LoadProgress& operator=(const LoadProgress&) = delete;

  // For a backend. Does nothing if this thread has none.
  static void add(std::int64_t bytes);

 private:
  std::function<void(std::int64_t)> show_;
  std::int64_t bytes_ = 0;
  LoadProgress* outer_;
};

}  // namespace moerun
