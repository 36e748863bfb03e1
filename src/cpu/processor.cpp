#include "cpu/processor.h"

#include <sys/syscall.h>
#include <unistd.h>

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

bool is_amd() {
#ifdef __x86_64__
  __builtin_cpu_init();
  return __builtin_cpu_is("amd");
#else
  return false;
#endif
}

Isa widest_isa(std::optional<Isa> cap) {
  auto isa = static_cast<int>(cap.value_or(Isa::kAmx));
  while (!has(static_cast<Isa>(isa))) --isa;
  return static_cast<Isa>(isa);
}

}  // namespace switchglu::cpu
