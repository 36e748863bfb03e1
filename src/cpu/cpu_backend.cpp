#include "cpu/cpu_backend.h"

#include <omp.h>
#include <pthread.h>

#include <algorithm>
#include <array>
#include <cstring>
#include <string_view>

#include "backend/gather.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"
#include "cpu/memory.h"
#include "cpu/pack.h"
#include "cpu/paths.h"

namespace switchglu::cpu {
namespace {

struct Target {
  const Kernels* kernels;
  std::string_view name;
};

/// A kernel's id is its place here. They start in the order of `Isa`.
constexpr std::array kTargets{
    Target{&portable_kernels, "tiled/portable"},
#ifdef __x86_64__
    Target{&avx2_kernels, "tiled/avx2"},
    Target{&avx512_kernels, "tiled/avx512"},
    Target{&avx2_fixed_point_kernels, "fixed_point/avx2"},
#endif
};

/// Fixed point does each token's work anew, so it loses once experts have two tokens or more.
/// float32 needs more digits than it has.
bool suits_fixed_point(const MatrixSpec& spec, const Problem& problem) {
  return visit_codec(spec.format, []<class Codec>(Codec) { return kHasFixedPoint<Codec>; }) &&
         problem.dtype != DType::kFloat32 && !problem.batch_invariant &&
         problem.tokens <= std::max<std::int64_t>(spec.experts / problem.top_k, 1);
}

Isa widest_isa(std::optional<Isa> cap) { return std::min(best_isa(), cap.value_or(best_isa())); }

const Kernels& widest_kernels(std::optional<Isa> cap) {
  return *kTargets[static_cast<int>(widest_isa(cap))].kernels;
}

/// `first` is the call's first product.
Kernel choose_kernel(const MatrixSpec& first, const Problem& problem, std::size_t workspace_bytes) {
  const Isa isa = widest_isa(problem.max_isa);
  if (isa == Isa::kAvx2 && suits_fixed_point(first, problem)) {
    return {kTargets.size() - 1, kTargets.back().name,
            "with so few tokens, AVX2 keeps up with memory only in integers", workspace_bytes};
  }
  const int id = static_cast<int>(isa);
  return {id, kTargets[id].name,
          isa == best_isa() ? "this is the processor's widest instruction set"
                            : "SWITCHGLU_ISA caps the instruction set",
          workspace_bytes};
}

const Kernels& kernels_for(const Call& call) { return *kTargets[call.kernel.id].kernels; }

class CpuBackend final : public Backend {
 public:
  /// A forked child has none of its parent's threads, and GCC's OpenMP would wait for them for
  /// ever. Dismissed before the fork, they are made anew on each side when next needed.
  CpuBackend() {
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
    return choose_kernel(spec.gate, problem, bytes(spec, problem.tokens, problem.top_k));
  }

  [[nodiscard]] Kernel select(const MatrixSpec& spec, const Problem& problem) const override {
    return choose_kernel(spec, problem,
                         linear::workspace_bytes(spec, problem.tokens, problem.top_k));
  }

  [[nodiscard]] std::size_t workspace_bytes(const Gather& gather) const override {
    return in_place::workspace_bytes(gather);
  }

  [[nodiscard]] std::size_t workspace_bytes(const Ordering& /*ordering*/) const override {
    return ordering_workspace_bytes();
  }

  void run(const PackedGlu& weights, const Call& call) const override {
    const auto path = call.path == Path::kFused ? fused::run : gather_qmm::run;
    path(kernels_for(call), weights, call);
  }

  void run(const PackedMatrix& weights, const Call& call) const override {
    linear::run(kernels_for(call), weights, call);
    if (call.selection != nullptr) run_selection(*call.selection);
  }

  void run(const Gating& gating) const override {
    run_gating(widest_kernels(gating.max_isa), gating);
  }

  void run(const Gather& gather) const override {
    in_place::run(widest_kernels(gather.max_isa), gather);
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

Isa best_isa() {
#ifdef __x86_64__
  // These also ask whether the system saves the registers. F16C is older than AVX2 on every make.
  __builtin_cpu_init();
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    return __builtin_cpu_supports("avx512f") ? Isa::kAvx512 : Isa::kAvx2;
  }
#endif
  return Isa::kPortable;
}

}  // namespace switchglu::cpu
