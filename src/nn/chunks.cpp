#include "nn/chunks.h"

#include <tuple>
#include <utility>

#include "ops/operands.h"
#include "ops/rows.h"

namespace switchglu::nn {

namespace {

/// Gathers the call's input if `weights` need that, into workspace that it takes from the context.
/// Returns the gathered rows, or else null.
const void* gather_input(const Backend& backend, const PackedMatrix& weights,
                         const ExpertCall& call, OpContext& context) {
  if (weights.spec.column_order != ColumnOrder::kPermuted) return nullptr;
  auto* rows = static_cast<std::byte*>(context.workspace);
  context.workspace = rows + gathered_bytes(weights.spec, call.routing.pairs(), call.dtype);
  backend.run(GatherColumns{.routing = call.routing,
                            .pairs_per_row = call.x_per_pair ? 1 : call.routing.top_k,
                            .columns = static_cast<int>(weights.spec.columns),
                            .order = weights.column_order,
                            .order_stride = weights.slot_bytes / 4,
                            .dtype = call.dtype,
                            .x = call.x,
                            .y = rows},
              context);
  return rows;
}

}  // namespace

ExpertCall chunk_of(ExpertCall call, std::int64_t first, std::int64_t count, std::int64_t inputs,
                    std::int64_t outputs) {
  Routing& routing = call.routing;
  const auto skip = []<class Void>(Void*& data, DType dtype, std::int64_t elements) {
    if (data != nullptr) data = element_at(BasicTensorView<Void>{data, dtype}, elements);
  };
  const std::int64_t first_pair = first * routing.top_k;
  skip(call.x, call.dtype, (call.x_per_pair ? first_pair : first) * inputs);
  skip(call.y, call.dtype, (routing.scores != nullptr ? first : first_pair) * outputs);
  skip(routing.ids.data, routing.ids.wide ? DType::kInt64 : DType::kInt32, first_pair);
  skip(routing.scores, routing.score_type, first_pair);
  routing.tokens = static_cast<int>(count);
  return call;
}

void run_chunk(const Backend& backend, const ExpertBank& weights, ExpertCall call,
               const CallPlan& plan, OpContext context) {
  const void* gate_x = gather_input(backend, weights.gate, call, context);
  call.up_x = gather_input(backend, weights.up, call, context);
  if (gate_x != nullptr) std::tie(call.x, call.x_per_pair) = std::pair(gate_x, true);
  backend.run(weights, call, plan, context);
}

void run_chunk(const Backend& backend, const PackedMatrix& weights, ExpertCall call,
               const CallPlan& plan, OpContext context) {
  if (const void* x = gather_input(backend, weights, call, context))
    std::tie(call.x, call.x_per_pair) = std::pair(x, true);
  backend.run(weights, call, plan, context);
}

void run_gemm(const Backend& backend, Gemm gemm, OpContext context) {
  if (const void* x = gather_input(backend, gemm.weights, gemm.call(), context))
    std::tie(gemm.x, gemm.shares_input) = std::pair(x, false);
  backend.run(gemm, context);
}

std::size_t gemm_workspace_bytes(const Backend& backend, const Gemm& gemm) {
  return gathered_bytes(gemm.weights.spec, gemm.tokens, gemm.dtype) +
         backend.workspace_bytes(&gemm);
}

}  // namespace switchglu::nn
