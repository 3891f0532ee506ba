#include "base/thread_pool.h"

#include <gtest/gtest.h>
#include <sched.h>
#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <csignal>
#include <fstream>
#include <latch>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "base/error.h"

namespace moerun {
namespace {

TEST(ThreadPool, RunsEveryIndexOnceOverManyJobs) {
  ThreadPool pool(5);
  ASSERT_EQ(pool.size(), 5);
  for (int job = 0; job < 2000; ++job) {
    std::vector<int> runs(job % 23);
    pool.parallel_for(std::ssize(runs), [&](std::int64_t index, int) { ++runs[index]; });
    ASSERT_EQ(runs, std::vector<int>(runs.size(), 1));
  }
}

// Each task blocks until all have started, so this ends only if every sleeper wakes.
TEST(ThreadPool, WakesSleepersAndGivesEachItsOwnNumber) {
  ThreadPool pool(4);
  for (int job = 0; job < 3; ++job) {
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
    std::latch started(4);
    std::atomic<int> numbers = 0;
    pool.parallel_for(4, [&](std::int64_t, int thread) {
      numbers |= 1 << thread;
      started.arrive_and_wait();
    });
    EXPECT_EQ(numbers, 0b1111);
  }
}

// A worker that only polled would be running or runnable for ever.
TEST(ThreadPool, IdleWorkersSleep) {
  ThreadPool pool(2);
  std::latch started(2);
  std::array<pid_t, 2> ids{};
  pool.parallel_for(2, [&](std::int64_t, int thread) {
    ids[thread] = gettid();
    started.arrive_and_wait();
  });
  const auto sleeps = [&] {
    std::string status;
    std::getline(std::ifstream("/proc/self/task/" + std::to_string(ids[1]) + "/stat"), status);
    return status.find(") S ") != std::string::npos;
  };
  int in_a_row = 0;
  for (int look = 0; look < 10000 && in_a_row < 20; ++look) {
    std::this_thread::sleep_for(std::chrono::milliseconds(1));
    in_a_row = sleeps() ? in_a_row + 1 : 0;
  }
  EXPECT_EQ(in_a_row, 20);
}

// The first index ends last, so the rest of its thread's share must go to the others.
TEST(ThreadPool, HelpsAThreadThatIsHeldUp) {
  ThreadPool pool(3);
  std::latch others(29);
  std::vector<int> threads(30);
  pool.parallel_for(30, [&](std::int64_t index, int thread) {
    threads[index] = thread;
    if (index == 0) {
      others.wait();
    } else {
      others.count_down();
    }
  });
  EXPECT_GT(std::set(threads.begin(), threads.end()).size(), 1);
}

TEST(ThreadPool, RethrowsAndStaysUsable) {
  ThreadPool pool(3);
  const auto throw_at_seven = [](std::int64_t index, int) {
    if (index == 7) {
      throw Error("seven");
    }
  };
  EXPECT_THROW(pool.parallel_for(100, throw_at_seven), Error);
  std::atomic<std::int64_t> sum = 0;
  pool.parallel_for(100, [&](std::int64_t index, int) { sum += index; });
  EXPECT_EQ(sum, 4950);
}

TEST(ThreadPool, WorkersLeaveSignalsToTheCaller) {
  ThreadPool pool(2);
  std::latch both(2);
  pool.parallel_for(2, [&](std::int64_t, int thread) {
    sigset_t blocked;
    pthread_sigmask(SIG_BLOCK, nullptr, &blocked);
    EXPECT_EQ(sigismember(&blocked, SIGINT), thread == 0 ? 0 : 1);
    both.arrive_and_wait();
  });
}

TEST(ThreadPool, DefaultCountFollowsTheAffinityMask) {
  int count = 0;
  std::jthread([&count] {
    cpu_set_t one;
    CPU_ZERO(&one);
    CPU_SET(sched_getcpu(), &one);
    ASSERT_EQ(sched_setaffinity(0, sizeof one, &one), 0);
    count = default_thread_count();
  }).join();
  EXPECT_EQ(count, 1);
}

}  // namespace
}  // namespace moerun
