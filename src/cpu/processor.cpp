#include "cpu/processor.h"

#include <omp.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <climits>
#include <cstdint>
#include <cstdlib>
#include <fstream>
#include <string>

#include "core/arithmetic.h"

#ifdef __x86_64__
#include <cpuid.h>
#endif

namespace switchglu::cpu {
namespace {

#ifdef __x86_64__
/// The builtins also ask whether the system saves the registers. F16C is older than AVX2 on every
/// make.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
}

bool has_avx512() { return has_avx2() && __builtin_cpu_supports("avx512f"); }

bool obtain_amx() {
  constexpr unsigned kTileAndBFloat = 1U << 24 | 1U << 22;
  constexpr int kRequestPermission = 0x1023;
  constexpr int kTileData = 18;
  unsigned unused = 0;
  unsigned features = 0;
  return __get_cpuid_count(7, 0, &unused, &unused, &unused, &features) != 0 &&
         (features & kTileAndBFloat) == kTileAndBFloat &&
         syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}
#endif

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

}  // namespace

bool has(Isa isa) {
#ifdef __x86_64__
  if (isa == Isa::kAvx2) return has_avx2();
  if (isa == Isa::kAvx512) return has_avx512();
  if (isa == Isa::kAmx) {
    static const bool is_obtained = has_vnni() && obtain_amx();
    return is_obtained;
  }
#elif defined(__aarch64__)
  if (isa == Isa::kNeon) return true;
#endif
  return isa == Isa::kPortable;
}

bool has_vnni() {
#ifdef __x86_64__
  return has_avx512() && __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vnni");
#else
  return false;
#endif
}

Isa widest_isa(std::optional<Isa> cap) {
  auto isa = static_cast<int>(cap.value_or(Isa::kAmx));
  while (!has(static_cast<Isa>(isa))) --isa;
  return static_cast<Isa>(isa);
}

int thread_count() {
  static const int most = [] {
    const char* given = std::getenv("OMP_NUM_THREADS");
    return given != nullptr && *given != '\0' ? INT_MAX : cpu_quota().value_or(INT_MAX);
  }();
  return std::min(omp_get_max_threads(), most);
}

std::optional<int> cpu_quota(const std::filesystem::path& membership,
                             const std::filesystem::path& mount) {
  std::optional<int> least;
  std::ifstream lines(membership);
  std::string id;
  std::string controllers;
  std::string name;
  while (std::getline(lines, id, ':') && std::getline(lines, controllers, ':') &&
         std::getline(lines, name)) {
    if (!controllers.empty() && ("," + controllers + ",").find(",cpu,") == std::string::npos)
      continue;
    // A container may see its own group at the top of the mount, whatever its name.
    for (auto group = std::filesystem::path(name).relative_path();; group = group.parent_path()) {
      if (const auto quota = quota_in(mount / controllers / group)) {
        least = std::min(*quota, least.value_or(INT_MAX));
      }
      if (group.empty()) break;
    }
  }
  return least;
}

}  // namespace switchglu::cpu
