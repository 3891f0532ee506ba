#pragma once

#include <chrono>
#include <cstdint>
#include <string>

namespace moerun::hub {

// Shows one file's download on stderr: a bar on a terminal, and otherwise a line now and then.
class Progress {
 public:
  // `done` of the `total` bytes were there before.
  Progress(std::string label, std::uint64_t done, std::uint64_t total);
  Progress(const Progress&) = delete;
  Progress& operator=(const Progress&) = delete;
  ~Progress();

  void advance(std::uint64_t bytes);

 private:
  using Clock = std::chrono::steady_clock;

  void show();

  std::string label_;
  std::uint64_t first_;
  std::uint64_t done_;
  std::uint64_t total_;
  bool terminal_;
  Clock::time_point started_ = Clock::now();
  Clock::time_point shown_ = started_;
};

}  // namespace moerun::hub
