#include "layer/planner.h"

#include <algorithm>
#include <array>
#include <utility>

#include "core/refuse.h"
#include "layer/act_order.h"
#include "layer/backends.h"
#include "layer/operands.h"

namespace switchglu {
namespace {

/// A call that would need a larger workspace runs in chunks. Each of them reads the weights again,
/// so a very large layer is allowed more.
std::size_t most_workspace_bytes(std::int64_t weight_bytes) {
  return std::clamp<std::size_t>(weight_bytes / 8, std::size_t{240} << 20, std::size_t{1} << 30);
}

/// Why the fused path is declined.
enum class Guard : std::uint8_t { kNone, kSwitchedOff, kTooWide, kMixedFormats, kTwoOrders };

Guard first_guard(const GluSpec& spec, const Options& options) {
  if (!options.fused) return Guard::kSwitchedOff;
  if (spec.width() > options.fused_max_dff.value_or(kMaxWidth)) return Guard::kTooWide;
  if (spec.gate.format != spec.up.format) return Guard::kMixedFormats;
  if (spec.up.column_order == ColumnOrder::kPermuted) return Guard::kTwoOrders;
  return Guard::kNone;
}

std::string explain(const GluSpec& spec, const Options& options) {
  switch (first_guard(spec, options)) {
    case Guard::kNone: break;
    case Guard::kSwitchedOff: return "SWITCHGLU_FUSED=0 turns fusion off";
    case Guard::kTooWide:
      return fmt::format("the expert width {} is above SWITCHGLU_FUSED_MAX_DFF={}", spec.width(),
                         options.fused_max_dff.value_or(kMaxWidth));
    case Guard::kMixedFormats:
      return fmt::format("gate ({}) and up ({}) differ in format", to_string(spec.gate.format),
                         to_string(spec.up.format));
    case Guard::kTwoOrders: return "gate and up differ in their act-order permutation";
  }
  return "gate and up share a format";
}

void check_limits(const Request& request) {
  if (request.tokens < 0) refuse("tokens is {}: expected 0 or more", request.tokens);
  if (request.top_k < 1 || request.top_k > kMaxTopK) {
    refuse("top_k is {}: a token may go to between 1 and {} experts", request.top_k, kMaxTopK);
  }
  check_float("x", request.dtype);
}

std::array<const MatrixSpec*, 3> matrices_of(const GluSpec& spec) {
  return {&spec.gate, &spec.up, &spec.down};
}
std::array<const MatrixSpec*, 1> matrices_of(const MatrixSpec& spec) { return {&spec}; }

template <class Spec>
Choice choose_kernel(const Spec& spec, std::int64_t experts, const Request& request, Path path) {
  check_limits(request);
  const std::size_t most = most_workspace_bytes(experts * spec.expert_bytes());
  const Backend& backend = backend_for(request.device);
  Problem problem{
      .tokens = static_cast<int>(std::min(request.tokens, kMaxChunkPairs / request.top_k)),
      .top_k = static_cast<int>(request.top_k),
      .dtype = request.dtype,
      .path = path,
      .batch_invariant = request.batch_invariant,
      .max_isa = request.options.max_isa};
  const auto matrices = matrices_of(spec);
  problem.may_round_weights = std::ranges::none_of(
      matrices, [&](const MatrixSpec* matrix) { return matrix->exceeds(request.dtype); });
  const auto select = [&] {
    Kernel kernel = backend.select(spec, problem);
    for (const MatrixSpec* matrix : matrices) {
      kernel.workspace_bytes +=
          gathered_bytes(*matrix, std::int64_t{problem.tokens} * problem.top_k, problem.dtype);
    }
    return kernel;
  };
  Kernel kernel = select();
  if (kernel.workspace_bytes <= most) return {path, kernel, problem.tokens};
  while (kernel.workspace_bytes > most && problem.tokens > 1) {
    const std::size_t fitting = problem.tokens * most / kernel.workspace_bytes;
    problem.tokens = std::max(static_cast<int>(fitting), 1);
    kernel = select();
  }
  // All of it, since a call of fewer tokens or of a narrower type may come closer to the bound.
  kernel.workspace_bytes = std::max(kernel.workspace_bytes, most);
  return {path, kernel, problem.tokens};
}

Plan with_reasons(const Choice& choice, const Request& request, std::string_view why_this_path) {
  std::string reason;  // Python plans each call, and this is quicker than formatting.
  reason.reserve(128);
  reason.append(why_this_path).append("; ").append(choice.kernel.reason);
  if (choice.chunk_tokens < request.tokens) {
    reason += fmt::format("; chunks of {} tokens bound the workspace", choice.chunk_tokens);
  }
  return {choice.path, std::string(choice.kernel.name), std::move(reason),
          choice.kernel.workspace_bytes};
}

}  // namespace

Choice choose(const GluSpec& spec, const Request& request) {
  const bool fused = first_guard(spec, request.options) == Guard::kNone;
  return choose_kernel(spec, spec.experts(), request, fused ? Path::kFused : Path::kGatherQmm);
}

Choice choose(const MatrixSpec& spec, const Request& request) {
  return choose_kernel(spec, spec.experts, request, Path::kGatherQmm);
}

Plan plan(const GluSpec& spec, const Request& request) {
  return with_reasons(choose(spec, request), request, explain(spec, request.options));
}

Plan plan(const MatrixSpec& spec, const Request& request) {
  return with_reasons(choose(spec, request), request, "a lone projection has nothing to fuse");
}

}  // namespace switchglu
