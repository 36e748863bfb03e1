#include "layer/act_order.h"

#include "backend/rows.h"
#include "core/arithmetic.h"

namespace switchglu {

std::size_t gathered_bytes(const MatrixSpec& spec, std::int64_t rows, DType dtype) {
  if (spec.column_order != ColumnOrder::kPermuted) return 0;
  return round_up(rows * spec.columns * size_of(dtype), kAlignment);
}

Call with_gathered_input(const Backend& backend, const PackedMatrix& weights, const Call& call) {
  if (weights.spec.column_order != ColumnOrder::kPermuted) return call;
  backend.run(ColumnGather{.routing = call.routing,
                           .pairs_per_row = call.x_per_pair ? 1 : call.routing.top_k,
                           .columns = static_cast<int>(weights.spec.columns),
                           .order = weights.column_order,
                           .dtype = call.dtype,
                           .x = call.x,
                           .y = call.workspace,
                           .stream = call.stream});
  Call gathered = call;
  gathered.x = call.workspace;
  gathered.x_per_pair = true;
  gathered.workspace = static_cast<std::byte*>(call.workspace) +
                       gathered_bytes(weights.spec, call.routing.pairs(), call.dtype);
  return gathered;
}

Call with_gathered_input(const Backend& backend, const PackedGlu& weights, const Call& call) {
  Call gathered = with_gathered_input(backend, weights.gate, call);
  if (weights.up.spec.column_order != ColumnOrder::kPermuted) return gathered;
  Call up = call;
  up.workspace = gathered.workspace;
  up = with_gathered_input(backend, weights.up, up);
  gathered.up_x = up.x;
  gathered.workspace = up.workspace;
  return gathered;
}

void run_linear(const Backend& backend, Linear linear) {
  const Call call = with_gathered_input(backend, linear.weights, linear.call());
  linear.x = call.x;
  linear.workspace = call.workspace;
  backend.run(linear);
}

std::size_t linear_workspace_bytes(const Backend& backend, const Linear& linear) {
  return gathered_bytes(linear.weights.spec, linear.tokens, linear.dtype) +
         backend.workspace_bytes(linear);
}

}  // namespace switchglu
