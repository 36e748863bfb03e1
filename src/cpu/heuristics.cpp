// Which kernels serve a call.

#include <algorithm>
#include <array>
#include <string_view>

#include "cpu/operators.h"
#include "cpu/processor.h"

namespace switchglu::cpu {
namespace {

[[maybe_unused]] bool has_tokens_per_expert(const MatrixSpec& spec, const ExpertCall& call,
                                            int least) {
  return call.routing.tokens >
         std::max<std::int64_t>(least * spec.experts / call.routing.top_k, least);
}

[[maybe_unused]] constexpr std::string_view kInt8Reason =
    "act_bits=8 quantizes the activations, since experts have several tokens";

struct Candidate {
  std::string_view name;
  Isa isa;  ///< the least that it needs
  const Kernels* tiled;
  // The rest is for kernels that replace some codecs' tiled ones, where they suit a call.
  const CodecTable* codecs = nullptr;
  bool (*suits)(const MatrixSpec& spec, const ExpertCall& call) = nullptr;
  std::string_view reason = {};
  bool rounds_weights = false;
  bool quantizes_activations = false;
};

/// The last candidate that can serve a call does. `CallPlan::kernel` is its index.
constexpr std::array kCandidates{
    Candidate{"tiled/portable", Isa::kPortable, &portable_kernels},
#ifdef __aarch64__
    Candidate{"tiled/neon", Isa::kNeon, &neon_kernels},
#endif
#ifdef __x86_64__
    Candidate{"tiled/avx2", Isa::kAvx2, &avx2_kernels},
    // This kernel does each token's work anew, and float32 needs more digits than it has.
    Candidate{"fixed_point/avx2", Isa::kAvx2, &avx2_kernels, &avx2_fixed_point_codecs,
              [](const MatrixSpec& spec, const ExpertCall& call) {
                return call.dtype != DType::kFloat32 && !has_tokens_per_expert(spec, call, 1);
              },
              "with so few tokens, only integers keep up with memory"},
    Candidate{"int8/avx2", Isa::kAvx2, &avx2_kernels, &avx2_int8_codecs,
              [](const MatrixSpec& spec, const ExpertCall& call) {
                return has_tokens_per_expert(spec, call, 1);
              },
              kInt8Reason, false, true},
    Candidate{"tiled/avx512", Isa::kAvx512, &avx512_kernels},
    Candidate{"fixed_point/avx512", Isa::kAvx512, &avx512_kernels, &vnni_fixed_point_codecs,
              [](const MatrixSpec& spec, const ExpertCall& call) {
                // In short groups, combining the digits costs more than they save.
                return has_vnni() &&
                       (spec.format.scale_columns() >= 32 || !has_tokens_per_expert(spec, call, 8));
              },
              "the codes fit the processor's integer products"},
    Candidate{"int8/avx512", Isa::kAvx512, &avx512_kernels, &vnni_int8_codecs,
              [](const MatrixSpec& spec, const ExpertCall& call) {
                return has_vnni() && has_tokens_per_expert(spec, call, 2);
              },
              kInt8Reason, false, true},
    Candidate{"matrix/amx", Isa::kAmx, &avx512_kernels, &amx_codecs,
              [](const MatrixSpec& spec, const ExpertCall& call) {
                return call.dtype == DType::kBFloat16 && has_tokens_per_expert(spec, call, 4);
              },
              "experts have bfloat16 tokens enough for the matrix unit", true},
#endif
};

}  // namespace

CallPlan choose_kernel(const MatrixSpec& first, bool may_round, const ExpertCall& call,
                       const OpContext& context) {
  // A batch-invariant call keeps to the tiled kernels, which serve every batch size.
  const auto serves = [&](const Candidate& candidate) {
    return candidate.codecs == nullptr ||
           (!context.batch_invariant && (may_round || !candidate.rounds_weights) &&
            (context.quantizes_activations || !candidate.quantizes_activations) &&
            (*candidate.codecs)[first.format.codec].multiply != nullptr &&
            candidate.suits(first, call));
  };
  const Isa isa = widest_isa(context.options.max_isa);
  int index = kCandidates.size() - 1;
  while (kCandidates[index].isa > isa || !serves(kCandidates[index])) --index;
  const Candidate& chosen = kCandidates[index];
  const auto because = [&](std::string_view reason) -> CallPlan {
    return {.kernel = index, .kernel_name = chosen.name, .reason = reason};
  };
  if (chosen.codecs != nullptr) return because(chosen.reason);
  if (chosen.isa != widest_isa(Isa::kAvx512))
    return because("SWITCHGLU_ISA caps the instruction set");
  return because(context.batch_invariant
                     ? "batch invariance keeps one kernel for every batch size"
                     : "no quicker kernel takes this format, type and number of tokens");
}

const Kernels& kernels_of(const CallPlan& plan) {
  static const auto tables = [] {
    std::array<Kernels, kCandidates.size()> all{};
    std::ranges::transform(kCandidates, all.begin(), [](const Candidate& candidate) {
      Kernels kernels = *candidate.tiled;
      for (std::size_t i = 0; candidate.codecs != nullptr && i < Codecs::kSize; ++i) {
        if ((*candidate.codecs)[i].multiply != nullptr) kernels.codecs[i] = (*candidate.codecs)[i];
      }
      return kernels;
    });
    return all;
  }();
  return tables[plan.kernel];
}

const Kernels& tiled_kernels(const OpContext& context) {
  const Isa isa =
      widest_isa(std::min(context.options.max_isa.value_or(Isa::kAvx512), Isa::kAvx512));
  return *std::ranges::find(kCandidates, isa, &Candidate::isa)->tiled;
}

}  // namespace switchglu::cpu
