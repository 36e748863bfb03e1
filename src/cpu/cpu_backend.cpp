#include "cpu/cpu_backend.h"

#include <omp.h>
#include <pthread.h>

#include <chrono>
#include <cstring>
#include <utility>
#include <vector>

#include "backend/gather.h"
#include "backend/linear.h"
#include "backend/stream.h"
#include "core/system.h"
#include "cpu/choice.h"
#include "cpu/contention.h"
#include "cpu/crew.h"
#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/paths.h"

namespace switchglu::cpu {
namespace {

class CpuStream final : public Stream {
  using Clock = std::chrono::steady_clock;

 public:
  [[nodiscard]] void* handle() const override { return nullptr; }
  [[nodiscard]] std::shared_ptr<void> allocate_on_host(std::size_t bytes) const override {
    return cpu::allocate(bytes);
  }
  void copy(void* to, const void* from, std::size_t bytes) override {
    std::memcpy(to, from, bytes);
  }
  void wait() override {}
  Work record(Work work) override {
    if (!Crew::may_spin()) return work;
    return [work = std::move(work)] { is_backing_off() ? work() : Crew::lead(work); };
  }

  void mark(int number) override {
    if (number >= std::ssize(marks_)) marks_.resize(number + 1);
    marks_[number] = Clock::now();
  }
  [[nodiscard]] double seconds(int from, int to) const override {
    return std::chrono::duration<double>(marks_[to] - marks_[from]).count();
  }

 private:
  std::vector<Clock::time_point> marks_;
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
    return cpu::allocate(bytes);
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

  [[nodiscard]] std::size_t packed_bytes(const MatrixSpec& spec) const override {
    return static_cast<std::size_t>(spec.experts * Layout(spec).expert_bytes);
  }

  void pack(const MatrixSpec& spec, std::int64_t first, std::span<const HostMatrix> experts,
            std::byte* out) const override {
    const Layout layout(spec);
    cpu::pack(experts, layout, out + first * layout.expert_bytes);
  }

  [[nodiscard]] HostMatrix unpack(const PackedMatrix& matrix, std::int64_t expert) const override {
    return cpu::unpack(matrix.spec, matrix.data + expert * Layout(matrix.spec).expert_bytes);
  }

  [[nodiscard]] Kernel select(const GluSpec& spec, const Problem& problem) const override {
    const auto bytes =
        problem.path == Path::kFused ? fused::workspace_bytes : gather_qmm::workspace_bytes;
    Kernel kernel = choose_kernel(spec.gate, problem);
    kernel.workspace_bytes = bytes(spec, problem.tokens, problem.top_k);
    return kernel;
  }

  [[nodiscard]] Kernel select(const MatrixSpec& spec, const Problem& problem) const override {
    Kernel kernel = choose_kernel(spec, problem);
    kernel.workspace_bytes = linear::workspace_bytes(spec, problem.tokens, problem.top_k);
    return kernel;
  }

  [[nodiscard]] std::size_t workspace_bytes(const Attention& attention) const override {
    return cpu::workspace_bytes(attention);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Gather& gather) const override {
    return in_place::workspace_bytes(gather);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Linear& linear) const override {
    return linear::workspace_bytes(linear);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Ordering& /*ordering*/) const override {
    return ordering_workspace_bytes();
  }

  void run(const PackedGlu& weights, const Call& call) const override {
    const auto path = call.path == Path::kFused ? fused::run : gather_qmm::run;
    path(kernels_of(call.kernel), weights, call);
  }

  void run(const PackedMatrix& weights, const Call& call) const override {
    linear::run(kernels_of(call.kernel), weights, call);
  }

  void run(const Linear& linear) const override {
    linear::run(kernels_of(choose_kernel(linear.weights.spec, linear.problem())), linear);
  }

  void run(const Gating& gating) const override {
    run_gating(tiled_kernels(gating.max_isa), gating);
  }

  void run(const Gather& gather) const override {
    in_place::run(tiled_kernels(gather.max_isa), gather);
  }

  void run(const Selection& selection) const override { run_selection(selection); }
  void run(const Ordering& ordering) const override { run_ordering(ordering); }
  void run(const Taking& taking) const override { run_taking(taking); }
  void run(const Adding& adding) const override { run_adding(adding); }
  void run(const IdMapping& mapping) const override { run_id_mapping(mapping); }
  void run(const ColumnGather& gather) const override { run_column_gather(gather); }
  void run(const GroupsToQuantize& groups) const override { run_quantizing(groups); }
  void run(const GroupsToDequantize& groups) const override { run_dequantizing(groups); }
  void run(const Embedding& embedding) const override { run_embedding(embedding); }
  void run(const Norm& norm) const override { run_norm(norm); }
  void run(const Rotation& rotation) const override { run_rotation(rotation); }
  void run(const Penalties& penalties) const override { run_penalties(penalties); }
  void run(const Drawing& drawing) const override { run_drawing(drawing); }

  void run(const Attention& attention) const override {
    run_attention(tiled_kernels(attention.max_isa), attention);
  }
};

}  // namespace

const Backend& backend() {
  // It is never destroyed, since other threads may be in a call while the process exits.
  static const auto& instance = *new CpuBackend;
  return instance;
}

}  // namespace switchglu::cpu
