#include "backend/rows.h"
#include "core/arithmetic.h"
#include "core/refuse.h"
#include "layer/backends.h"
#include "layer/operands.h"
#include "switchglu/gather.h"

namespace switchglu {
namespace {

/// Without memory.
Ordering ordering_of(const GatherSort& pairs) {
  const auto& [x, indices] = pairs;
  const Ids ids = ids_of("indices", indices);
  if (indices.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  const std::int64_t tokens = without_last(indices.shape).elements();
  if (x.shape.rank() < 3 || without_last(without_last(x.shape)).elements() != tokens) {
    refuse("x has shape {}: expected [..., M, K] with a matrix for each of the {} rows of indices",
           to_string(x.shape), tokens);
  }
  return {.ids = ids, .count = count_of("indices", indices.shape.elements(), "elements")};
}

/// The order goes ahead of the back end's own workspace.
std::size_t order_bytes(const Ordering& ordering) {
  return round_up(ordering.count * sizeof(int), kAlignment);
}

void take(const Backend& backend, Taking taking, const TensorView& from,
          const MutableTensorView& to) {
  if (to.bytes() == 0) return;
  taking.row_bytes = static_cast<std::int64_t>(to.bytes()) / taking.rows;
  taking.from = from.data;
  taking.to = to.data;
  backend.run(taking);
}

}  // namespace

Needs needs(const GatherSort& pairs) {
  const Ordering ordering = ordering_of(pairs);
  return {{ordering.count, pairs.x.shape[-2], pairs.x.shape[-1]},
          order_bytes(ordering) + backend_for(pairs.x.device).workspace_bytes(ordering)};
}

void gather_sort(const GatherSort& pairs, const Sorted& sorted, const Context& context) {
  const Needs needed = needs(pairs);
  Ordering ordering = ordering_of(pairs);
  check_like("the sorted x", sorted.x.dtype, "x", pairs.x.dtype);
  check_like("the sorted indices", sorted.indices.dtype, "indices", pairs.indices.dtype);
  if (sorted.inv_order.dtype != DType::kInt32) {
    refuse("inv_order is {}: expected int32", to_string(sorted.inv_order.dtype));
  }
  const auto check = [&](std::string_view name, const MutableTensorView& result,
                         const Shape& shape) {
    const Operands operands{name, result, "x", pairs.x.device};
    operands.check_input("x", pairs.x);
    operands.check_input("indices", pairs.indices);
    operands.check_result(shape);
  };
  check("the sorted x", sorted.x, needed.shape);
  check("the sorted indices", sorted.indices, {ordering.count});
  check("inv_order", sorted.inv_order, {ordering.count});
  if (ordering.count == 0) return;
  check_workspace(context, needed.workspace_bytes);

  ordering.order = static_cast<int*>(context.workspace);
  ordering.places = static_cast<int*>(sorted.inv_order.data);
  ordering.workspace = static_cast<std::byte*>(context.workspace) + order_bytes(ordering);
  ordering.stream = context.stream;
  const Backend& backend = backend_for(pairs.x.device);
  backend.run(ordering);
  Taking taking{.ids = {ordering.order},
                .id_count = ordering.count,
                .rows = ordering.count,
                .stream = context.stream};
  take(backend, taking, pairs.indices, sorted.indices);
  taking.ids_per_row = static_cast<int>(pairs.indices.shape[-1]);
  take(backend, taking, pairs.x, sorted.x);
}

Shape unsorted_shape(const Shape& x, const Shape& inv_order) {
  if (x.rank() == 0) refuse("x has shape []: expected [pairs, ...]");
  Shape shape = inv_order;
  for (int axis = 1; axis < x.rank(); ++axis) shape.push_back(x[axis]);
  return shape;
}

void scatter_unsort(const TensorView& x, const TensorView& inv_order, const MutableTensorView& y,
                    void* stream) {
  const Ids ids = ids_of("inv_order", inv_order);
  check_like("y", y.dtype, "x", x.dtype);
  const Operands operands{"y", y, "x", x.device};
  operands.check_input("x", x);
  operands.check_input("inv_order", inv_order);
  operands.check_result(unsorted_shape(x.shape, inv_order.shape));
  take(backend_for(x.device),
       {.ids = ids,
        .id_count = count_of("x", x.shape[0], "rows"),
        .rows = count_of("inv_order", inv_order.shape.elements(), "elements"),
        .stream = stream},
       x, y);
}

}  // namespace switchglu
