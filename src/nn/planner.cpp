#include "nn/planner.h"

#include <algorithm>
#include <cstdio>

#include "core/refuse.h"
#include "ops/operands.h"

namespace switchglu::nn {

namespace {

/// A call that would need a larger workspace runs in chunks. Each of them reads the weights again,
/// so a very large layer is allowed more.
std::size_t max_workspace_bytes(std::int64_t weight_bytes) {
  return std::clamp<std::size_t>(weight_bytes / 8, std::size_t{240} << 20, std::size_t{1} << 30);
}

/// Why the fused path is declined.
enum class Guard : std::uint8_t { kNone, kSwitchedOff, kTooWide, kMixedFormats, kTwoOrders };

Guard first_guard(const GluSpec& spec, const Options& options) {
  if (!options.fused) return Guard::kSwitchedOff;
  if (spec.intermediate_size() > options.fused_max_dff.value_or(kMaxWidth)) return Guard::kTooWide;
  if (spec.gate.format != spec.up.format) return Guard::kMixedFormats;
  if (spec.up.column_order == ColumnOrder::kPermuted) return Guard::kTwoOrders;
  return Guard::kNone;
}

/// Shortens the chunks until the workspace is within bounds. `plan_chunk(call)` asks the back end.
template <class PlanChunk>
CallPlan plan_chunks(std::span<const MatrixSpec> matrices, const CallShape& shape, Path path,
                     const PlanChunk& plan_chunk) {
  if (shape.tokens < 0) refuse("tokens is {}: expected 0 or more", shape.tokens);
  if (shape.top_k < 1 || shape.top_k > kMaxTopK) {
    refuse("top_k is {}: a token may go to between 1 and {} experts", shape.top_k, kMaxTopK);
  }
  check_float("x", shape.dtype);
  std::int64_t weight_bytes = 0;
  for (const MatrixSpec& matrix : matrices) weight_bytes += matrix.experts * matrix.expert_bytes();
  const std::size_t max_bytes = max_workspace_bytes(weight_bytes);

  const auto plan_for = [&](std::int64_t tokens) {
    const Routing routing{.tokens = static_cast<int>(tokens),
                          .top_k = static_cast<int>(shape.top_k),
                          .expert_map = {.size = shape.mapped_experts}};
    CallPlan plan = plan_chunk(ExpertCall{shape.dtype, routing});
    plan.path = path;
    plan.chunk_tokens = routing.tokens;
    for (const MatrixSpec& matrix : matrices)
      plan.workspace_bytes += gathered_bytes(matrix, routing.pairs(), shape.dtype);
    return plan;
  };
  CallPlan plan = plan_for(std::min(shape.tokens, kMaxChunkPairs / shape.top_k));
  if (plan.workspace_bytes <= max_bytes) return plan;
  while (plan.workspace_bytes > max_bytes && plan.chunk_tokens > 1) {
    plan = plan_for(
        std::max(static_cast<int>(plan.chunk_tokens * max_bytes / plan.workspace_bytes), 1));
  }
  // It takes all of the bound, since a call of fewer tokens or a narrower type may come closer to
  // it.
  plan.workspace_bytes = std::max(plan.workspace_bytes, max_bytes);
  // Unless the last chunk is small, equal ones leave fewer tiles that are partly filled.
  if (const std::int64_t size = plan.chunk_tokens; 2 * (shape.tokens % size) > size) {
    plan.chunk_tokens = static_cast<int>(ceil_div(shape.tokens, ceil_div(shape.tokens, size)));
  }
  return plan;
}

}  // namespace

std::size_t gathered_bytes(const MatrixSpec& spec, std::int64_t rows, DType dtype) {
  if (spec.column_order != ColumnOrder::kPermuted) return 0;
  return round_up(rows * spec.columns * size_of(dtype), kAlignment);
}

CallPlan plan_call(const GluSpec& spec, const CallShape& shape, Device device,
                   const OpContext& context) {
  const Path path =
      first_guard(spec, context.options) == Guard::kNone ? Path::kFused : Path::kGatherQmm;
  return plan_chunks(spec.matrices(), shape, path, [&](const ExpertCall& call) {
    return backend_for(device).plan(spec, path, call, context);
  });
}

CallPlan plan_call(const MatrixSpec& spec, const CallShape& shape, Device device,
                   const OpContext& context) {
  return plan_chunks({&spec, 1}, shape, Path::kGatherQmm, [&](const ExpertCall& call) {
    return backend_for(device).plan(spec, call, context);
  });
}

std::string explain_path(const GluSpec& spec, const Options& options) {
  switch (first_guard(spec, options)) {
    case Guard::kNone: break;
    case Guard::kSwitchedOff: return "SWITCHGLU_FUSED=0 turns fusion off";
    case Guard::kTooWide:
      return fmt::format("the intermediate size {} is above SWITCHGLU_FUSED_MAX_DFF={}",
                         spec.intermediate_size(), options.fused_max_dff.value_or(kMaxWidth));
    case Guard::kMixedFormats:
      return fmt::format("gate ({}) and up ({}) differ in format", to_string(spec.gate.format),
                         to_string(spec.up.format));
    case Guard::kTwoOrders: return "gate and up differ in their act-order permutation";
  }
  return spec.has_gate() ? "gate and up share a format" : "the experts have no gate";
}

Plan explain(const CallPlan& plan, std::int64_t tokens, std::string_view why_this_path) {
  std::string reason = fmt::format("{}; {}", why_this_path, plan.reason);
  if (plan.chunk_tokens < tokens)
    reason += fmt::format("; chunks of {} tokens bound the workspace", plan.chunk_tokens);
  return {plan.path, std::string(plan.kernel_name), reason, plan.workspace_bytes};
}

void trace(const Plan& plan, const CallShape& shape, Device device) {
  fmt::print(stderr, "switchglu: path={} tokens={} top_k={} dtype={} device={} kernel={} ({})\n",
             to_string(plan.path), shape.tokens, shape.top_k, to_string(shape.dtype),
             to_string(device), plan.kernel, plan.reason);
}

}  // namespace switchglu::nn
