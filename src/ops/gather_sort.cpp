#include "core/common.h"
#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/operands.h"
#include "ops/rows.h"
#include "switchglu/gather.h"

namespace switchglu {
namespace {

/// Returns the sort of the pairs, still without its outputs.
Argsort argsort_of(const GatherSort& pairs) {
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
std::size_t order_bytes(const Argsort& sort) {
  return round_up(sort.count * sizeof(int), kAlignment);
}

void gather_rows(const Backend& backend, GatherRows gather, const TensorView& from,
                 const MutableTensorView& to, void* stream) {
  if (to.bytes() == 0) return;
  gather.row_bytes = static_cast<std::int64_t>(to.bytes()) / gather.rows;
  gather.from = from.data;
  gather.to = to.data;
  backend.run(gather, {stream});
}

}  // namespace

Needs needs(const GatherSort& pairs) {
  const Argsort sort = argsort_of(pairs);
  return {{sort.count, pairs.x.shape[-2], pairs.x.shape[-1]},
          order_bytes(sort) + backend_for(pairs.x.device).workspace_bytes(&sort)};
}

void gather_sort(const GatherSort& pairs, const Sorted& sorted, const Context& context) {
  const Needs needed = needs(pairs);
  Argsort sort = argsort_of(pairs);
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
  check("the sorted indices", sorted.indices, {sort.count});
  check("inv_order", sorted.inv_order, {sort.count});
  if (sort.count == 0) return;
  void* workspace = get_workspace(context, needed.workspace_bytes);

  sort.order = static_cast<int*>(workspace);
  sort.inverse = static_cast<int*>(sorted.inv_order.data);

  const Backend& backend = backend_for(pairs.x.device);
  backend.run(sort, {context.stream, static_cast<std::byte*>(workspace) + order_bytes(sort)});
  GatherRows gather{.ids = {sort.order}, .id_count = sort.count, .rows = sort.count};
  gather_rows(backend, gather, pairs.indices, sorted.indices, context.stream);
  gather.ids_per_row = static_cast<int>(pairs.indices.shape[-1]);
  gather_rows(backend, gather, pairs.x, sorted.x, context.stream);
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
  gather_rows(backend_for(x.device),
              {.ids = ids,
               .id_count = count_of("x", x.shape[0], "rows"),
               .rows = count_of("inv_order", inv_order.shape.elements(), "elements")},
              x, y, stream);
}

}  // namespace switchglu
