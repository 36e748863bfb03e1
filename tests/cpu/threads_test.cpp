#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/threads.h"
#include "tests/support/threads.h"
#include "tests/support/variable.h"

namespace switchglu::cpu {
namespace {

TEST(ThreadPool, EachJobSeesAllOfTheOneBefore) {
  constexpr int kLength = 101;
  constexpr int kJobs = 50;
  const std::vector<std::byte> weights(100'003);
  std::vector<int> now(kLength);
  std::vector<int> next(kLength);
  std::iota(now.begin(), now.end(), 0);
  ThreadPool::run_with_pool([&] {
    for (int job = 0; job < kJobs; ++job) {
      ThreadPool::current()->prefetch(std::span(weights).subspan(job));
      parallel_for(job % 7 != 0, kLength, [&](int i) { next[i] = now[(i + 30) % kLength]; });
      now.swap(next);
    }
  });
  for (int i = 0; i < kLength; ++i) EXPECT_EQ(now[i], (i + 30 * kJobs) % kLength);
}

TEST(ThreadPool, AJobHasEveryThreadOnlyIfItIsWorthThem) {
  ThreadPool::run_with_pool([] {
    for (const bool is_worth : {true, false, true}) {
      std::atomic<int> threads = 0;
      in_parallel(is_worth, [&] {
        ++threads;
#pragma omp barrier
        EXPECT_EQ(threads, is_worth ? thread_count() : 1);
      });
    }
  });
}

TEST(ThreadPool, SpinsOnlyIfItMayAndEveryThreadHasAProcessor) {
  const auto may_spin = [](const char* policy, int threads) {
    const test::Variable variable("OMP_WAIT_POLICY", policy);
    const test::Threads scope(threads);
    return std::pair{ThreadPool::may_spin(), thread_count()};
  };
  EXPECT_TRUE(may_spin("", 1).first);
  EXPECT_FALSE(may_spin("PASSIVE", 1).first);
  // A control group's quota may cap the threads.
  const auto [spins, threads] = may_spin("active", omp_get_num_procs() + 1);
  EXPECT_EQ(spins, threads <= omp_get_num_procs());
}

TEST(ThreadPool, AnExceptionDismissesItAndReachesTheCaller) {
  EXPECT_THAT(
      [] { ThreadPool::run_with_pool([] { throw std::runtime_error("from the leader"); }); },
      testing::ThrowsMessage<std::runtime_error>("from the leader"));
  EXPECT_EQ(ThreadPool::current(), nullptr);
}

}  // namespace
}  // namespace switchglu::cpu
