#include <gtest/gtest.h>

#include "cpu/contention.h"

namespace switchglu::cpu {
namespace {

using std::chrono_literals::operator""ms;
using std::chrono_literals::operator""s;

TEST(Contention, ASharedCoreShowsButWakingAndHousekeepingDoNot) {
  const SchedulerStats before{5s, 3s, 1000};
  const auto after = [&](auto running, auto runnable, int slices) {
    return SchedulerStats{5s + running, 3s + runnable, 1000 + slices}.shows_contention(before);
  };
  EXPECT_TRUE(after(10ms, 10ms, 4));
  EXPECT_FALSE(after(10ms, 10ms, 300));
  EXPECT_FALSE(after(17ms, 3ms, 1));
  EXPECT_FALSE(after(500ms, 10ms, 4));
  EXPECT_FALSE(SchedulerStats().shows_contention({}));
}

TEST(Contention, ATeamDoesNotContendWithItself) {
  EXPECT_FALSE(others_are_runnable("9.52 3.58 0.59 16/311 4242\n", 16));
  EXPECT_TRUE(others_are_runnable("9.52 3.58 0.59 17/311 4242\n", 16));
  EXPECT_TRUE(others_are_runnable("", 16));
}

TEST(Contention, BackoffsGrowOnlyWhileItLasts) {
  EXPECT_EQ(next_backoff(0ms, 1000s), 50ms);
  EXPECT_EQ(next_backoff(50ms, 40ms), 200ms);
  EXPECT_EQ(next_backoff(3200ms, 300ms), 3200ms);
  EXPECT_EQ(next_backoff(3200ms, 2s), 50ms);
}

}  // namespace
}  // namespace switchglu::cpu
