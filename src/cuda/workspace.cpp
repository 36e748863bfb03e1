#include "cuda/workspace.h"

#include <algorithm>

namespace switchglu::cuda {
namespace {

constexpr int kMostLaunches = 3;

/// A job of an expert with several has at least a tile of tokens.
int most_jobs(int pairs) { return std::min(pairs, pairs / kTokenTile + int{kMaxExperts} + 1); }

}  // namespace

Ledger::Ledger(Arena& arena, int pairs)
    : schedule{arena.take<ScoredPair>(pairs), arena.take<Band>(most_jobs(pairs)),
               arena.take<int>(1)},
      zero_bytes(arena.used()) {
  queues = arena.take<int>(kMostLaunches);
  progress = arena.take<int>(most_jobs(pairs));
  zero_bytes = arena.used() - zero_bytes;
}

GluWorkspace::GluWorkspace(void* buffer, const GluSpec& spec, const Problem& problem,
                           KernelKind kind)
    : arena(buffer),
      ledger(arena, problem.tokens * problem.top_k),
      result_type(kind == KernelKind::kPrefill ? problem.dtype : DType::kFloat32) {
  const std::int64_t pairs = std::int64_t{problem.tokens} * problem.top_k;
  const std::int64_t values = pairs * Layout(spec.gate).padded_rows();
  const std::int64_t result_values = pairs * Layout(spec.down).padded_rows();

  // Every type has room for exponents, so that a wider type never needs less.
  const auto take_exponents = [&](Hidden& rows, std::int64_t count, DType dtype) {
    const std::size_t before = arena.used();
    rows.exponents = arena.take<std::uint8_t>(count / kStripRows);
    int* largest = arena.take<int>(pairs);
    if (kind != KernelKind::kLatency) rows.largest = largest;
    if (dtype == DType::kFloat16) ledger.zero_bytes += arena.used() - before;
  };
  take_exponents(hidden, values, problem.dtype);
  take_exponents(results, result_values, result_type);
  hidden.data = arena.take<std::byte>(values * static_cast<int>(size_of(problem.dtype)));
  results.data = arena.take<std::byte>(result_values * static_cast<int>(size_of(result_type)));
  if (problem.path == Path::kGatherQmm) {
    gate = arena.take<float>(values);
    up = arena.take<float>(values);
  }
}

std::size_t workspace_bytes(const GluSpec& spec, const Problem& problem, KernelKind kind) {
  // The stream kernel keeps wider rows, so a shorter call may need more.
  Problem shorter = problem;
  shorter.tokens = std::min(problem.tokens, most_stream_tokens(spec.experts(), problem.top_k));
  return std::max(GluWorkspace(nullptr, spec, problem, kind).arena.used(),
                  GluWorkspace(nullptr, spec, shorter, KernelKind::kStream).arena.used());
}

std::size_t workspace_bytes(const MatrixSpec& /*spec*/, const Problem& problem) {
  Arena arena;
  const Ledger ledger(arena, problem.tokens * problem.top_k);
  return arena.used();
}

}  // namespace switchglu::cuda
