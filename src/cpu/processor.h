#pragma once

// What this processor and its system offer.

#include <cstddef>
#include <filesystem>
#include <optional>

#include "switchglu/plan.h"

namespace switchglu::cpu {

/// Asking for AMX obtains the system's permission to use it, for the whole process.
bool has(Isa isa);
bool has_vnni();
bool is_amd();

/// The widest that it has, and that `cap` allows.
Isa widest_isa(std::optional<Isa> cap = {});

/// OpenMP's number, which follows the affinity. Unless OMP_NUM_THREADS gives that, no more than the
/// container has time for: surplus threads would all be stopped while they wait for each other.
int thread_count();

/// The processors' worth of time that the tightest of a process's control groups allows, rounded
/// up.
std::optional<int> cpu_quota(const std::filesystem::path& membership = "/proc/self/cgroup",
                             const std::filesystem::path& mount = "/sys/fs/cgroup");

/// The bytes that the system has available, and that those groups still allow this process.
std::size_t free_memory(const std::filesystem::path& membership = "/proc/self/cgroup",
                        const std::filesystem::path& mount = "/sys/fs/cgroup");

}  // namespace switchglu::cpu
