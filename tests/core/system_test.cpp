#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <future>
#include <map>
#include <string>

#include "core/system.h"

namespace switchglu::test {
namespace {

namespace fs = std::filesystem;

using Files = std::map<std::string, std::string>;

/// Calls `read(membership, mount)` on made-up control groups.
template <class Read>
auto in_groups(const char* membership, Files files, const Read& read) {
  const fs::path root = fs::path(testing::TempDir()) / ("groups" + std::to_string(getpid()));
  files["membership"] = membership;
  for (const auto& [name, text] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const auto result = read(root / "membership", root);
  fs::remove_all(root);
  return result;
}

std::optional<int> quota_of(const char* membership, const Files& files) {
  return in_groups(membership, files, cpu_quota);
}

std::size_t free_of(const char* membership, const Files& files) {
  return in_groups(membership, files, free_memory);
}

TEST(FreeMemory, WhatOthersInTheGroupHoldIsNotFreeButPageCacheIs) {
  Files files{{"a/memory.max", "2000000"}, {"a/memory.current", "1900000"}};
  EXPECT_EQ(free_of("0::/a", files), 100000);
  files["a/memory.stat"] =
      "anon 900000\nfile 1000000\nshmem 300000\ninactive_file 500000\nactive_file 200000";
  EXPECT_EQ(free_of("0::/a", files), 800000);
}

TEST(FreeMemory, Version1CountsTheCacheOfTheWholeHierarchy) {
  EXPECT_EQ(
      free_of("4:memory:/a", {{"memory/a/memory.limit_in_bytes", "2000000"},
                              {"memory/a/memory.usage_in_bytes", "1900000"},
                              {"memory/a/memory.stat",
                               "inactive_file 1\ntotal_inactive_file 30\ntotal_active_file 4"}}),
      100034);
}

TEST(FreeMemory, TheFullestGroupCountsAndNotTheSmallest) {
  Files files{{"a/memory.max", "9000000"},   {"a/memory.current", "8999000"},
              {"a/b/memory.max", "2000000"}, {"a/b/memory.current", "10"},
              {"a/b/c/memory.max", "max"},   {"a/b/c/memory.current", "10"}};
  EXPECT_EQ(free_of("0::/a/b/c", files), 1000);
  files["a/memory.current"] = "9000100";
  EXPECT_EQ(free_of("0::/a/b/c", files), 0);
  EXPECT_GT(free_of("0::/", {{"memory.max", "max"}}), 9000000);
}

TEST(ThreadCount, AChosenNumberHoldsOnEveryThread) {
  const int usual = thread_count();
  set_thread_count(usual + 3);
  EXPECT_EQ(std::async(std::launch::async, thread_count).get(), usual + 3);
  set_thread_count(0);
  EXPECT_EQ(thread_count(), usual);
}

TEST(CpuQuota, TheTightestGroupCountsRoundedUp) {
  EXPECT_EQ(quota_of("0::/", {{"cpu.max", "150000 100000"}}), 2);
  EXPECT_EQ(quota_of("0::/a/b/c", {{"a/cpu.max", "300000 100000"},
                                   {"a/b/cpu.max", "max 100000"},
                                   {"a/b/c/cpu.max", "800000 100000"}}),
            3);
}

TEST(CpuQuota, Version1WithTheGroupAtTheTopOfTheMount) {
  EXPECT_EQ(quota_of("5:cpuset:/x\n4:cpu,cpuacct:/docker/x",
                     {{"cpu,cpuacct/cpu.cfs_quota_us", "50000"},
                      {"cpu,cpuacct/cpu.cfs_period_us", "100000"}}),
            1);
}

TEST(CpuQuota, NoLimit) {
  EXPECT_EQ(quota_of("0::/", {{"cpu.max", "max 100000"}}), std::nullopt);
  EXPECT_EQ(quota_of("1:cpu:/", {{"cpu/cpu.cfs_quota_us", "-1"}, {"cpu/cpu.cfs_period_us", "1"}}),
            std::nullopt);
  EXPECT_EQ(quota_of("", {}), std::nullopt);
}

}  // namespace
}  // namespace switchglu::test
