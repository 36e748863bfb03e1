#include "core/system.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <fstream>
#include <map>
#include <string>

namespace switchglu::test {
namespace {

namespace fs = std::filesystem;

std::optional<int> quota_of(const char* membership, std::map<std::string, std::string> files) {
  const fs::path root = fs::path(testing::TempDir()) / ("groups" + std::to_string(getpid()));
  files["membership"] = membership;
  for (const auto& [name, text] : files) {
    fs::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text << '\n';
  }
  const std::optional<int> quota = cpu_quota(root / "membership", root);
  fs::remove_all(root);
  return quota;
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
