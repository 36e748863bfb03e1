#pragma once

// The threads and memory that the system allows this process.

#include <cstddef>
#include <filesystem>
#include <memory>
#include <optional>

namespace switchglu {

/// Returns what `set_thread_count` gave, or else OpenMP's number, which follows the affinity.
/// Unless OMP_NUM_THREADS gives that, no more than the container has time for: surplus threads
/// would all be stopped while they wait for each other.
int thread_count();

/// Unlike `omp_set_num_threads`, it holds for calls from every thread. 0 restores the default.
void set_thread_count(int count);

/// Returns the processors' worth of time that the tightest of a process's control groups allows,
/// rounded up.
std::optional<int> cpu_quota(const std::filesystem::path& membership = "/proc/self/cgroup",
                             const std::filesystem::path& mount = "/sys/fs/cgroup");

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

/// A buffer of at least a huge page starts on one.
std::shared_ptr<void> allocate_host(std::size_t bytes);

/// The bytes that the system has available, and that those groups and the process's limits on data
/// and address space still allow. Page cache that the kernel can reclaim counts as free.
std::size_t free_memory(const std::filesystem::path& membership = "/proc/self/cgroup",
                        const std::filesystem::path& mount = "/sys/fs/cgroup");

}  // namespace switchglu
