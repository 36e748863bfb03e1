#include "core/system.h"

#include <malloc.h>
#include <omp.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <new>
#include <string>

#include "core/common.h"

#include "switchglu/device.h"

namespace switchglu {
namespace {

constexpr std::int64_t kKilobyte = 1024;

std::atomic<int> chosen_threads = 0;  // NOLINT(*-non-const-global-variables)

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

/// Returns the number after `key` in a file of keys and values.
std::optional<std::int64_t> read_field(const std::filesystem::path& file, std::string_view key) {
  std::ifstream words(file);
  for (std::string word; words >> word;) {
    if (std::int64_t number = 0; word == key && words >> number) return number;
  }
  return {};
}

/// What a version of control groups calls a group's figures, which include its descendants'.
struct MemoryNames {
  const char* limit;  ///< No limit is "max" in version 2, and a huge number in version 1.
  const char* usage;
  std::array<const char*, 2> page_cache;  ///< in memory.stat; shared memory is in neither
};
constexpr std::array<MemoryNames, 2> kMemoryNames{
    {{"memory.max", "memory.current", {"active_file", "inactive_file"}},
     {"memory.limit_in_bytes",
      "memory.usage_in_bytes",
      {"total_active_file", "total_inactive_file"}}}};

std::optional<std::int64_t> free_in(const std::filesystem::path& group) {
  for (const MemoryNames& names : kMemoryNames) {
    std::int64_t limit = 0;
    std::int64_t used = 0;
    if (!(std::ifstream(group / names.limit) >> limit)) continue;
    std::ifstream(group / names.usage) >> used;
    for (const char* key : names.page_cache) {
      used -= read_field(group / "memory.stat", key).value_or(0);
    }
    return limit - std::max<std::int64_t>(used, 0);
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

/// Returns what is left of a resource limit, whose use is `key` in the process's status.
std::int64_t free_under(decltype(RLIMIT_AS) resource, std::string_view key) {
  rlimit limit{};
  if (getrlimit(resource, &limit) != 0 || limit.rlim_cur > INT64_MAX) return INT64_MAX;
  malloc_trim(0);  // What the allocator keeps of an earlier cache would count as used.
  return static_cast<std::int64_t>(limit.rlim_cur) -
         kKilobyte * read_field("/proc/self/status", key).value_or(0);
}

}  // namespace

void set_thread_count(int count) { chosen_threads = count; }

int thread_count() {
  static const int limit = [] {
    const char* given = std::getenv("OMP_NUM_THREADS");
    return given != nullptr && *given != '\0' ? INT_MAX : cpu_quota().value_or(INT_MAX);
  }();
  const int chosen = chosen_threads;
  return chosen > 0 ? chosen : std::min(omp_get_max_threads(), limit);
}

std::optional<int> cpu_quota(const std::filesystem::path& membership,
                             const std::filesystem::path& mount) {
  return tightest(membership, mount, "cpu", quota_in);
}

std::shared_ptr<void> allocate_host(std::size_t bytes) {
  // On small pages, a stream of weights would wait for a page walk every 4 KB.
  const bool is_large = bytes >= kHugePageBytes;
  void* memory = nullptr;
  if (posix_memalign(&memory, is_large ? kHugePageBytes : kAlignment,
                     std::max(bytes, kAlignment)) != 0) {
    throw std::bad_alloc();
  }
#ifdef MADV_HUGEPAGE
  if (is_large) madvise(memory, bytes, MADV_HUGEPAGE);  // only advice: a refusal costs only speed
#endif
  return {memory, std::free};
}

std::size_t free_memory(const std::filesystem::path& membership,
                        const std::filesystem::path& mount) {
  const auto available = read_field("/proc/meminfo", "MemAvailable:");
  const std::int64_t least =
      std::min({available ? kKilobyte * *available : INT64_MAX,
                tightest(membership, mount, "memory", free_in).value_or(INT64_MAX),
                free_under(RLIMIT_DATA, "VmData:"), free_under(RLIMIT_AS, "VmSize:")});
  return std::max<std::int64_t>(least, 0);
}

}  // namespace switchglu
