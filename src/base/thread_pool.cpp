#include "base/thread_pool.h"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <csignal>
#include <exception>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "base/core_limits.h"
#include "base/fail.h"

namespace moerun {
namespace {

// Leaves the signals that are sent to the process to the threads that expect them.
void refuse_signals() {
  sigset_t signals;
  sigfillset(&signals);
  for (const int own : {SIGBUS, SIGFPE, SIGILL, SIGPROF, SIGSEGV}) {
    sigdelset(&signals, own);
  }
  pthread_sigmask(SIG_BLOCK, &signals, nullptr);
}

void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

// A condition on atomics that threads wait for. They poll it through the gaps within a step and
// between two, giving way to any other thread that wants the core, and then sleep.
class Signal {
 public:
  template <class Condition>
  void wait(Condition condition) {
    constexpr auto kPatience = std::chrono::milliseconds(1);
    constexpr int kPollsBetweenYields = 512;
    const auto start = std::chrono::steady_clock::now();
    do {
      for (int poll = 0; poll < kPollsBetweenYields; ++poll) {
        if (condition()) {
          return;
        }
        relax();
      }
      std::this_thread::yield();
    } while (std::chrono::steady_clock::now() - start < kPatience);

    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, condition);
    --sleepers_;
  }

  // Call after making the condition true.
  void notify() {
    if (sleepers_ > 0) {
      const std::scoped_lock lock(mutex_);
      wake_.notify_all();
    }
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The indices of a job that are left to one thread. Each share has a cache line of its own, which
// no other thread writes until it has run out of work.
class alignas(64) Share {
 public:
  enum class End : std::uint8_t { front, back };

  void assign(std::int64_t first, std::int64_t last) {
    range_.store({static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(last)},
                 std::memory_order_release);
  }

  std::optional<std::int64_t> take(End end) {
    for (Range range = range_; range.first < range.last;) {
      Range rest = range;
      const std::int64_t index = end == End::front ? rest.first++ : --rest.last;
      if (range_.compare_exchange_weak(range, rest)) {
        return index;
      }
    }
    return std::nullopt;
  }

 private:
  struct alignas(8) Range {
    std::uint32_t first;
    std::uint32_t last;
  };

  std::atomic<Range> range_{};
};

}  // namespace

int default_thread_count() {
  return std::max(1, std::min(physical_cores(), cores_in_quota()));
}

// A job ends when its tasks have run, whichever threads ran them, so a worker that is asleep or
// descheduled delays nothing. Only a thread that holds an index reads `task`.
struct ThreadPool::State {
  explicit State(int threads) : shares(threads) {}

  std::vector<Share> shares;
  std::atomic<bool> stopping = false;
  std::atomic<bool> failed = false;
  std::exception_ptr error;
  alignas(64) const Task* task = nullptr;
  alignas(64) std::atomic<std::uint64_t> jobs = 0;  // That have started.
  alignas(64) std::atomic<std::int64_t> unfinished = 0;
  alignas(64) Signal work_ready;
  Signal work_done;
  std::vector<std::jthread> workers;

  ~State() {
    stopping = true;
    work_ready.notify();
  }

  void run_task(std::int64_t index, int thread) {
    try {
      if (!failed) {
        (*task)(index, thread);
      }
    } catch (...) {
      if (!failed.exchange(true)) {
        error = std::current_exception();
      }
    }
  }

  void drain(Share& share, Share::End end, int thread) {
    std::int64_t finished = 0;
    for (; const std::optional<std::int64_t> index = share.take(end); ++finished) {
      run_task(*index, thread);
    }
    if (finished > 0 && unfinished.fetch_sub(finished) == finished) {
      work_done.notify();
    }
  }

  void run_tasks(int thread) {
    drain(shares[thread], Share::End::front, thread);
    for (const Share& share : shares) {
      __builtin_prefetch(&share);  // So that the waits for other cores' lines overlap.
    }
    for (std::size_t step = 1; step < shares.size(); ++step) {
      drain(shares[(thread + step) % shares.size()], Share::End::back, thread);
    }
  }

  void serve(int thread) {
    refuse_signals();
    for (std::uint64_t seen = 0; !stopping;) {
      work_ready.wait([&] { return jobs != seen || stopping; });
      seen = jobs;
      run_tasks(thread);
    }
  }
};

ThreadPool::ThreadPool(int threads)
    : state_(std::make_unique<State>(threads > 0 ? threads : default_thread_count())) {
  try {
    for (int thread = 1; thread < size(); ++thread) {
      state_->workers.emplace_back(&State::serve, state_.get(), thread);
    }
  } catch (const std::system_error& error) {
    fail("cannot start {} threads: {}", size(), error.what());
  }
}

ThreadPool::~ThreadPool() = default;

int ThreadPool::size() const {
  return static_cast<int>(state_->shares.size());
}

void ThreadPool::parallel_for(std::int64_t count, const Task& task) {
  State& state = *state_;
  if (count <= 1 || state.workers.empty()) {
    for (std::int64_t index = 0; index < count; ++index) {
      task(index, 0);
    }
    return;
  }
  state.task = &task;
  state.unfinished = count;
  const std::int64_t threads = std::min<std::int64_t>(size(), count);
  for (std::int64_t thread = 0; thread < threads; ++thread) {
    state.shares[thread].assign(count * thread / threads, count * (thread + 1) / threads);
  }
  ++state.jobs;
  state.work_ready.notify();
  state.run_tasks(0);
  state.work_done.wait([&state] { return state.unfinished == 0; });
  if (state.failed) {
    state.failed = false;
    std::rethrow_exception(std::exchange(state.error, nullptr));
  }
}

}  // namespace moerun
