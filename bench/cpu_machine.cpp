#include <fmt/format.h>
#include <omp.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <cstring>
#include <fstream>

#include "bench/machine.h"
#include "core/system.h"
#include "cpu/processor.h"

namespace switchglu::bench {
namespace {

constexpr std::size_t kLine = 64;

/// The two loops that find a processor's ceilings, on vectors of `kBytes`.
template <int kBytes>
struct Loops {
  static constexpr int kChains = 12;  // enough to hide the latency of two FMA units
  static constexpr int kRounds = 1 << 21;
  static constexpr double kFlops = 2.0 * kRounds * kChains * kBytes / sizeof(float);

  /// Walks `streams` equal parts side by side, which keeps more misses in flight than one would.
  /// Odd styles prefetch only as far as the second-level cache.
  [[gnu::always_inline]] static void read(const std::byte* from, std::size_t bytes, int style) {
    using Words [[gnu::vector_size(kBytes)]] = std::uint64_t;
    constexpr std::size_t kPrefetchAhead = 1024;
    const int streams = 1 << style / 2;
    const std::size_t part = bytes / streams / kLine * kLine;
    Words seen{};
    for (std::size_t offset = 0; offset < part; offset += kLine) {
      for (int stream = 0; stream < streams; ++stream) {
        const std::byte* line = from + stream * part + offset;
        style % 2 == 0 ? __builtin_prefetch(line + kPrefetchAhead)
                       : __builtin_prefetch(line + 2 * kPrefetchAhead, 0, 2);
        for (std::size_t at = 0; at < kLine; at += kBytes) {
          Words words;
          std::memcpy(&words, line + at, kBytes);
          seen ^= words;
        }
      }
    }
    keep(seen);
  }

  [[gnu::always_inline]] static void multiply_add() {
    using Floats [[gnu::vector_size(kBytes)]] = float;
    Floats sums[kChains];
    for (int chain = 0; chain < kChains; ++chain)
      sums[chain] = Floats{} + static_cast<float>(chain);
    for (int round = 0; round < kRounds; ++round) {
#pragma GCC unroll 12
      for (Floats& sum : sums) sum = sum * 0.999F + 0.5F;
    }
    Floats total{};
#pragma GCC unroll 12
    for (const Floats& sum : sums) total += sum;
    keep(total);
  }

  /// Stops the compiler from dropping the work behind `value`.
  template <class Vector>
  [[gnu::always_inline]] static void keep(const Vector& value) {
    const Vector copy = value;
    asm volatile("" : : "m"(copy));
  }
};

struct Ceilings {
  void (*read)(const std::byte* from, std::size_t bytes, int style);
  void (*multiply_add)();
  double flops;
};

#ifdef __x86_64__
[[gnu::target("avx2,fma")]] void read_avx2(const std::byte* from, std::size_t bytes, int style) {
  Loops<32>::read(from, bytes, style);
}
[[gnu::target("avx2,fma")]] void multiply_add_avx2() { Loops<32>::multiply_add(); }
[[gnu::target("avx512f")]] void read_avx512(const std::byte* from, std::size_t bytes, int style) {
  Loops<64>::read(from, bytes, style);
}
[[gnu::target("avx512f")]] void multiply_add_avx512() { Loops<64>::multiply_add(); }
#endif

/// The floor is the processor's, so SWITCHGLU_ISA does not cap it.
Ceilings widest_loops() {
#ifdef __x86_64__
  if (cpu::has(Isa::kAvx512)) return {read_avx512, multiply_add_avx512, Loops<64>::kFlops};
  if (cpu::has(Isa::kAvx2)) return {read_avx2, multiply_add_avx2, Loops<32>::kFlops};
#endif
  return {Loops<16>::read, Loops<16>::multiply_add, Loops<16>::kFlops};
}

class CpuMachine final : public Machine {
 public:
  std::string name() override {
    std::ifstream info("/proc/cpuinfo");
    std::string line;
    while (std::getline(info, line) && !line.starts_with("model name")) {
    }
    const std::string model = info ? line.substr(line.find(": ") + 2) : "CPU";
    return fmt::format("{}, {} threads", model, thread_count());
  }

  void copy(void* to, const void* from, std::size_t bytes) override {
    if (bytes > 0) std::memcpy(to, from, bytes);
  }
  void fill(void* to, std::byte value, std::size_t bytes) override {
    std::fill_n(static_cast<std::byte*>(to), bytes, value);
  }

  Timer timer(const Work& work) override {
    return [work] {
      const auto start = std::chrono::steady_clock::now();
      work(nullptr);
      return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
    };
  }

  void read(const void* from, std::size_t bytes, int style, void* /*stream*/) override {
#pragma omp parallel num_threads(thread_count())
    {
      const std::size_t share = bytes / omp_get_num_threads() / kLine * kLine;
      loops_.read(static_cast<const std::byte*>(from) + omp_get_thread_num() * share, share, style);
    }
  }
  [[nodiscard]] int read_styles() const override { return 8; }

  std::optional<double> flop_rate(DType /*dtype*/) override {
    const Timer once = timer([&](void*) {
#pragma omp parallel num_threads(thread_count())
      loops_.multiply_add();
    });
    double best = once();
    // Long enough to catch a moment in which a shared machine has the cores free.
    for (int attempt = 0; attempt < 100; ++attempt) best = std::min(best, once());
    return loops_.flops * thread_count() / best;
  }

 private:
  Ceilings loops_ = widest_loops();
};

}  // namespace

Machine& cpu_machine() {
  static CpuMachine machine;
  return machine;
}

}  // namespace switchglu::bench
