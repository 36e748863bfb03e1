#include "cpu/cpu_backend.h"

#include <omp.h>
#include <pthread.h>

#include <cstring>

#include "backend/gather.h"
#include "backend/linear.h"
#include "cpu/choice.h"
#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/paths.h"
#include "cpu/processor.h"

namespace switchglu::cpu {
namespace {

class CpuBackend final : public Backend {
 public:
  /// A forked child has none of its parent's threads, and GCC's OpenMP would wait for them for
  /// ever. Dismissed before the fork, they are made anew on each side when next needed.
  CpuBackend() {
    thread_count();  // It reads files the first time, which a call must not.
    pthread_atfork([] { omp_pause_resource_all(omp_pause_soft); }, nullptr, nullptr);
  }

  [[nodiscard]] std::shared_ptr<void> allocate(std::size_t bytes) const override {
    return cpu::allocate(bytes);
  }

  void upload(void* to, const void* from, std::size_t bytes) const override {
    std::memcpy(to, from, bytes);
  }

  [[nodiscard]] std::size_t packed_bytes(const MatrixSpec& spec) const override {
    return static_cast<std::size_t>(spec.experts * Layout(spec).expert_bytes);
  }

  void pack(const StoredProjection& projection, std::byte* out) const override {
    cpu::pack(projection, out);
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
  void run(const GroupsToQuantize& groups) const override { run_quantizing(groups); }
  void run(const GroupsToDequantize& groups) const override { run_dequantizing(groups); }
};

}  // namespace

const Backend& backend() {
  static const CpuBackend instance;
  return instance;
}

}  // namespace switchglu::cpu
