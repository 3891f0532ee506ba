#pragma once

#include <cstdint>
#include <functional>
#include <memory>

namespace moerun {

// The physical cores that this process may use, after its affinity mask and cgroup quota.
int default_thread_count();

// Workers that spin briefly between jobs, since a decode step has hundreds, and then sleep.
class ThreadPool {
 public:
  // `thread` is in [0, size()), and no two running tasks share one: it indexes scratch memory.
  using Task = std::function<void(std::int64_t index, int thread)>;

  // The caller counts as one of the threads. 0 means default_thread_count().
  explicit ThreadPool(int threads = 0);
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  [[nodiscard]] int size() const;

  // Runs the task for each index in [0, count), below 2^32, and waits. Each thread takes an even
  // share of consecutive indices in rising order, and then helps the others from their ends.
  // Rethrows the first exception of a task. A task must not call this itself.
  void parallel_for(std::int64_t count, const Task& task);

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace moerun
