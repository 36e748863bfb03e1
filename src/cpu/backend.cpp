#include "cpu/backend.h"

#include <omp.h>
#include <pthread.h>

#include <chrono>
#include <cstring>
#include <utility>
#include <vector>

#include "cpu/operators.h"
#include "cpu/threads.h"
#include "ops/convert.h"
#include "ops/hyper_connection.h"
#include "ops/norm.h"

namespace switchglu::cpu {

namespace {

/// Square tiles keep both sides of a transpose in the first-level cache.
template <class Op>
void run_in_tiles(const Op& shared) {
  constexpr std::int64_t kSide = 32;
  const Extent extent = shared.extent;
  const bool is_worth = omp_in_parallel() == 0 && extent.rows * extent.columns > 1 << 14;
  parallel_for(is_worth, ceil_div(extent.rows, kSide), [&](std::int64_t tile) {
    const Op op = shared;  // The compiler knows that no store aliases a copy.
    for (std::int64_t first = 0; first < extent.columns; first += kSide) {
      const std::int64_t end = std::min(first + kSide, extent.columns);
      for (std::int64_t row = tile * kSide; row < std::min((tile + 1) * kSide, extent.rows);
           ++row) {
        for (std::int64_t column = first; column < end; ++column) op(row, column);
      }
    }
  });
}

class CpuStream final : public Stream {
  using Clock = std::chrono::steady_clock;

 public:
  [[nodiscard]] void* handle() const override { return nullptr; }
  [[nodiscard]] std::shared_ptr<void> allocate_pinned(std::size_t bytes) const override {
    return allocate_host(bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void synchronize() override {}
  Work capture(Work work) override {
    if (!ThreadPool::may_spin()) return work;
    return
        [work = std::move(work)] { is_backing_off() ? work() : ThreadPool::run_with_pool(work); };
  }

  void record_event(int number) override {
    if (number >= std::ssize(events_)) events_.resize(number + 1);
    events_[number] = Clock::now();
  }
  [[nodiscard]] double elapsed_seconds(int from, int to) const override {
    return std::chrono::duration<double>(events_[to] - events_[from]).count();
  }

 private:
  std::vector<Clock::time_point> events_;
};

/// The CPU has finished all that it was given.
class CpuEvent final : public Event {
 public:
  void record(void* /*stream*/) override {}
  void hold(void* /*stream*/) const override {}
  void wait() const override {}
};

class CpuBackend final : public Backend {
 public:
  /// A forked child has none of its parent's threads, and GCC's OpenMP would wait for them for
  /// ever. Dismissed before the fork, they are made anew on each side when next needed.
  CpuBackend() {
    // These two allocate the first time, which a call must not.
    thread_count();
    is_backing_off();
    const auto dismiss_threads = [] {
      end_backoff();
      omp_pause_resource_all(omp_pause_soft);
    };
    pthread_atfork(dismiss_threads, nullptr, nullptr);
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    return allocate_host(bytes);
  }

  [[nodiscard]] MappedMemory allocate_mapped(std::size_t bytes) const override {
    const std::shared_ptr<void> memory = allocate_host(bytes);
    return {memory, static_cast<std::byte*>(memory.get())};
  }

  [[nodiscard]] std::unique_ptr<Event> make_event() const override {
    return std::make_unique<CpuEvent>();
  }

  [[nodiscard]] std::size_t free_bytes() const override { return free_memory(); }

  [[nodiscard]] std::unique_ptr<Stream> make_stream() const override {
    return std::make_unique<CpuStream>();
  }

  void upload(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  void download(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  void convert(const Conversion& conversion) const override {
    std::visit([](const auto* op) { run_in_tiles(*op); }, conversion);
  }

  [[nodiscard]] std::size_t packed_bytes(const MatrixSpec& spec) const override {
    return static_cast<std::size_t>(Layout(spec).matrix_bytes);
  }
  void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
            std::int64_t slot_bytes) const override {
    cpu::pack(spec, experts, out, slot_bytes);
  }
  [[nodiscard]] OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* packed) const override {
    return cpu::unpack(spec, packed);
  }

  [[nodiscard]] CallPlan plan(const GluSpec& spec, Path path, const ExpertCall& call,
                              const OpContext& context) const override {
    return cpu::plan(spec, path, call, context);
  }
  [[nodiscard]] CallPlan plan(const MatrixSpec& spec, const ExpertCall& call,
                              const OpContext& context) const override {
    return cpu::plan(spec, call, context);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Operator& any) const override {
    return std::visit(
        [](const auto* op) -> std::size_t {
          if constexpr (requires { workspace_of(*op); }) return workspace_of(*op);
          return 0;
        },
        any);
  }

  void run(const ExpertBank& weights, const ExpertCall& call, const CallPlan& plan,
           const OpContext& context) const override {
    cpu::run(weights, call, plan, context);
  }
  void run(const PackedMatrix& weights, const ExpertCall& call, const CallPlan& plan,
           const OpContext& context) const override {
    cpu::run(weights, call, plan, context);
  }

 private:
  void dispatch(const Operator& any, const OpContext& context) const override {
    std::visit([&](const auto* op) { cpu::run(*op, context); }, any);
  }
};

}  // namespace

const Backend& backend() {
  // It is never destroyed, since other threads may be in a call while the process exits.
  static const auto& instance = *new CpuBackend;
  return instance;
}

}  // namespace switchglu::cpu
