#include "cpu/choice.h"

#include <algorithm>
#include <array>
#include <string_view>

#include "cpu/processor.h"

namespace switchglu::cpu {
namespace {

[[maybe_unused]] bool has_tokens_per_expert(const MatrixSpec& spec, const Problem& problem,
                                            int least) {
  return problem.tokens > std::max<std::int64_t>(least * spec.experts / problem.top_k, least);
}

struct Candidate {
  std::string_view name;
  Isa isa;  ///< the least that it needs
  const Kernels* tiled;
  // The rest is for kernels that replace some codecs' tiled ones, where they suit a problem.
  const CodecTable* codecs = nullptr;
  bool (*suits)(const MatrixSpec& spec, const Problem& problem) = nullptr;
  std::string_view reason = {};
};

/// The last that can serve does. A kernel's id is its place here.
constexpr std::array kCandidates{
    Candidate{"tiled/portable", Isa::kPortable, &portable_kernels},
#ifdef __aarch64__
    Candidate{"tiled/neon", Isa::kNeon, &neon_kernels},
#endif
#ifdef __x86_64__
    Candidate{"tiled/avx2", Isa::kAvx2, &avx2_kernels},
    // It does each token's work anew, and float32 needs more digits than it has.
    Candidate{"fixed_point/avx2", Isa::kAvx2, &avx2_kernels, &avx2_fixed_point_codecs,
              [](const MatrixSpec& spec, const Problem& problem) {
                return problem.dtype != DType::kFloat32 && !has_tokens_per_expert(spec, problem, 1);
              },
              "with so few tokens, only integers keep up with memory"},
    Candidate{"tiled/avx512", Isa::kAvx512, &avx512_kernels},
    Candidate{"fixed_point/avx512", Isa::kAvx512, &avx512_kernels, &vnni_fixed_point_codecs,
              [](const MatrixSpec& spec, const Problem& problem) {
                // In short groups, combining the digits costs more than they save.
                return has_vnni() &&
                       (spec.format.group_size >= 32 || !has_tokens_per_expert(spec, problem, 8));
              },
              "the codes fit the processor's integer products"},
    Candidate{"matrix/amx", Isa::kAmx, &avx512_kernels, &amx_codecs,
              [](const MatrixSpec& spec, const Problem& problem) {
                return problem.dtype == DType::kBFloat16 && problem.may_round_weights &&
                       has_tokens_per_expert(spec, problem, 4);
              },
              "experts have bfloat16 tokens enough for the matrix unit"},
#endif
};

/// A batch-invariant call keeps to the tiled kernels, which serve every batch size.
bool serves(const Candidate& candidate, const MatrixSpec& spec, const Problem& problem) {
  if (candidate.codecs == nullptr) return true;
  return !problem.batch_invariant && (*candidate.codecs)[spec.format.codec].multiply != nullptr &&
         candidate.suits(spec, problem);
}

}  // namespace

Kernel choose_kernel(const MatrixSpec& first, const Problem& problem) {
  const Isa isa = widest_isa(problem.max_isa);
  int id = kCandidates.size() - 1;
  while (kCandidates[id].isa > isa || !serves(kCandidates[id], first, problem)) --id;
  const Candidate& chosen = kCandidates[id];
  if (chosen.codecs != nullptr) return {id, chosen.name, chosen.reason};
  if (chosen.isa != widest_isa(Isa::kAvx512))
    return {id, chosen.name, "SWITCHGLU_ISA caps the instruction set"};
  return {id, chosen.name,
          problem.batch_invariant
              ? "batch invariance keeps one kernel for every batch size"
              : "no quicker kernel takes this format, type and number of tokens"};
}

const Kernels& kernels_of(const Kernel& kernel) {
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
  return tables[kernel.id];
}

const Kernels& tiled_kernels(std::optional<Isa> cap) {
  const Isa isa = widest_isa(std::min(cap.value_or(Isa::kAvx512), Isa::kAvx512));
  return *std::ranges::find(kCandidates, isa, &Candidate::isa)->tiled;
}

}  // namespace switchglu::cpu
