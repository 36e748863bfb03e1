#include "cuda/workspace.h"

#include <algorithm>

namespace switchglu::cuda {
namespace {

constexpr int kMostLaunches = 3;

Hidden take_rows(Arena& arena, std::int64_t values, DType dtype) {
  return {arena.take<std::byte>(values * static_cast<std::int64_t>(size_of(dtype))),
          arena.take<std::uint8_t>(values / kStripRows)};
}

}  // namespace

Ledger::Ledger(Arena& arena, int pairs, int arrival_count)
    : schedule{arena.take<Job>(pairs), arena.take<int>(pairs), arena.take<int>(pairs),
               arena.take<int>(1)},
      counter_count(kMostLaunches + pairs + arrival_count),
      counters(arena.take<int>(counter_count)) {
  if (counters == nullptr) return;
  progress = counters + kMostLaunches;
  arrivals = progress + pairs;
}

GluWorkspace::GluWorkspace(void* buffer, const GluSpec& spec, const Problem& problem,
                           KernelKind kind)
    : arena(buffer),
      ledger(arena, problem.tokens * problem.top_k,
             problem.tokens * stream_shares(Layout(spec.down))),
      result_type(kind == KernelKind::kPrefill ? problem.dtype : DType::kFloat32) {
  const std::int64_t pairs = std::int64_t{problem.tokens} * problem.top_k;
  const std::int64_t values = pairs * Layout(spec.gate).padded_rows();
  hidden = take_rows(arena, values, problem.dtype);
  results = take_rows(arena, pairs * Layout(spec.down).padded_rows(), result_type);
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
  const Ledger ledger(arena, problem.tokens * problem.top_k, 0);
  return arena.used();
}

}  // namespace switchglu::cuda
