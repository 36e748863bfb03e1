#include "core/system.h"

#include <omp.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

#include "core/arithmetic.h"

namespace switchglu {
namespace {

/// Version 2 has both numbers in one file. No limit is "max" there, and -1 in version 1.
std::optional<int> quota_in(const std::filesystem::path& group) {
  std::int64_t quota = 0;
  std::int64_t period = 0;
  if (!(std::ifstream(group / "cpu.max") >> quota >> period)) {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  if (quota <= 0 || period <= 0) return {};
  return static_cast<int>(std::min<std::int64_t>(ceil_div(quota, period), INT_MAX));
}

/// No limit is "max" in version 2, and a huge number in version 1.
std::optional<std::int64_t> memory_in(const std::filesystem::path& group) {
  for (const char* file : {"memory.max", "memory.limit_in_bytes"}) {
    if (std::int64_t bytes = 0; std::ifstream(group / file) >> bytes) return bytes;
  }
  return {};
}

/// The least `limit_in(folder)` over a process's groups that have the `controller`.
template <class Number>
std::optional<Number> tightest(const std::filesystem::path& membership,
                               const std::filesystem::path& mount, const std::string& controller,
                               std::optional<Number> (*limit_in)(const std::filesystem::path&)) {
  std::optional<Number> least;
  std::ifstream lines(membership);
  std::string id;
  std::string controllers;
  std::string name;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, name)) {
    if (!controllers.empty() &&
        ("," + controllers + ",").find("," + controller + ",") == std::string::npos) {
      continue;
    }
    // A container may see its own group at the top of the mount, whatever its name.
    for (auto group = std::filesystem::path(name).relative_path();; group = group.parent_path()) {
      if (const auto limit = limit_in(mount / controllers / group)) {
        least = std::min(*limit, least.value_or(*limit));
      }
      if (group.empty()) break;
    }
  }
  return least;
}

/// A line such as "MemAvailable:  1234 kB".
std::optional<std::int64_t> kernel_bytes(const char* file, std::string_view key) {
  std::ifstream words(file);
  for (std::string word; words >> word;) {
    if (std::int64_t kilobytes = 0; word == key && words >> kilobytes) return kilobytes << 10;
  }
  return {};
}

}  // namespace

int thread_count() {
  static const int most = [] {
    const char* given = std::getenv("OMP_NUM_THREADS");
    return given != nullptr && *given != '\0' ? INT_MAX : cpu_quota().value_or(INT_MAX);
  }();
  return std::min(omp_get_max_threads(), most);
}

std::optional<int> cpu_quota(const std::filesystem::path& membership,
                             const std::filesystem::path& mount) {
  return tightest(membership, mount, "cpu", quota_in);
}

std::size_t free_memory(const std::filesystem::path& membership,
                        const std::filesystem::path& mount) {
  const std::int64_t available = kernel_bytes("/proc/meminfo", "MemAvailable:").value_or(INT64_MAX);
  const std::int64_t allowed =
      tightest(membership, mount, "memory", memory_in).value_or(INT64_MAX) -
      kernel_bytes("/proc/self/status", "RssAnon:").value_or(0);
  return std::clamp<std::int64_t>(allowed, 0, available);
}

}  // namespace switchglu
