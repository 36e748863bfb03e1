#include "cpu/crew.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <omp.h>

#include <numeric>
#include <stdexcept>
#include <utility>
#include <vector>

#include "cpu/parallel.h"
#include "tests/support/threads.h"
#include "tests/support/variable.h"

namespace switchglu::cpu {
namespace {

TEST(Crew, EachJobSeesAllOfTheOneBefore) {
  constexpr int kLength = 101;
  constexpr int kJobs = 50;
  const std::vector<std::byte> weights(100'003);
  std::vector<int> now(kLength);
  std::vector<int> next(kLength);
  std::iota(now.begin(), now.end(), 0);
  Crew::lead([&] {
    for (int job = 0; job < kJobs; ++job) {
      Crew::current()->read_ahead(std::span(weights).subspan(job));
      parallel_for(job % 7 != 0, kLength, [&](int i) { next[i] = now[(i + 30) % kLength]; });
      now.swap(next);
    }
  });
  for (int i = 0; i < kLength; ++i) EXPECT_EQ(now[i], (i + 30 * kJobs) % kLength);
}

TEST(Crew, AJobHasEveryThreadOnlyIfItIsWorthThem) {
  Crew::lead([] {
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

TEST(Crew, SpinsOnlyIfItMayAndEveryThreadHasAProcessor) {
  const auto may_spin = [](const char* policy, int threads) {
    const test::Variable variable("OMP_WAIT_POLICY", policy);
    const test::Threads scope(threads);
    return std::pair{Crew::may_spin(), thread_count()};
  };
  EXPECT_TRUE(may_spin("", 1).first);
  EXPECT_FALSE(may_spin("PASSIVE", 1).first);
  // A control group's quota may cap the threads.
  const auto [spins, threads] = may_spin("active", omp_get_num_procs() + 1);
  EXPECT_EQ(spins, threads <= omp_get_num_procs());
}

TEST(Crew, AnExceptionDismissesItAndReachesTheCaller) {
  EXPECT_THAT([] { Crew::lead([] { throw std::runtime_error("from the leader"); }); },
              testing::ThrowsMessage<std::runtime_error>("from the leader"));
  EXPECT_EQ(Crew::current(), nullptr);
}

}  // namespace
}  // namespace switchglu::cpu
