#include "switchglu/gather.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>

#include "arrays.h"

namespace switchglu::python {
namespace {

constexpr auto kIndices = Arrays::Role::kIndices;

template <class Product>
nb::object multiply(Arrays& arrays, const Product& product,
                    void (*run)(const Product&, const MutableTensorView&, const Context&,
                                const Options&)) {
  const Needs needed = needs(product);
  const Arrays::Result y = arrays.result(needed.shape, product.x.dtype);
  const Context context = arrays.context(needed.workspace_bytes);
  const Options options = Options::from_environment();
  unlocked([&] { run(product, y.view, context, options); });
  return y.array;
}

nb::object qmm(nb::handle x, nb::handle w, nb::handle scales, nb::handle biases,
               nb::handle lhs_indices, nb::handle rhs_indices, std::optional<int> group_size,
               std::optional<int> bits, const std::string& mode,
               std::optional<float> global_scale) {
  Arrays arrays;
  const GatherQmm product{
      .x = arrays.view("x", x),
      .w = {arrays.view("w", w), arrays.view("scales", scales),
            arrays.optional_view("biases", biases)},
      .how = {mode, group_size, bits, global_scale},
      .lhs_indices = arrays.optional_view("lhs_indices", lhs_indices, kIndices),
      .rhs_indices = arrays.optional_view("rhs_indices", rhs_indices, kIndices)};
  return multiply(arrays, product, gather_qmm);
}

nb::object fused_gate(nb::handle x, nb::handle gate_w, nb::handle gate_s, nb::handle gate_b,
                      nb::handle indices, nb::handle x_up, std::optional<int> group_size,
                      std::optional<int> bits, const std::string& mode,
                      std::optional<float> global_scale) {
  Arrays arrays;
  const FusedGate product{.x = arrays.view("x", x),
                          .gate = {arrays.view("gate_w", gate_w), arrays.view("gate_s", gate_s),
                                   arrays.optional_view("gate_b", gate_b)},
                          .indices = arrays.view("indices", indices, kIndices),
                          .x_up = arrays.view("x_up", x_up),
                          .how = {mode, group_size, bits, global_scale}};
  return multiply(arrays, product, fused_gate_qmv_silu_mul);
}

nb::tuple sort(nb::handle x, nb::handle indices) {
  Arrays arrays;
  const GatherSort pairs{arrays.view("x", x), arrays.view("indices", indices, kIndices)};
  const Needs needed = needs(pairs);
  const Arrays::Result rows = arrays.result(needed.shape, pairs.x.dtype);
  const Arrays::Result ids = arrays.result({needed.shape[0]}, pairs.indices.dtype);
  const Arrays::Result places = arrays.result({needed.shape[0]}, DType::kInt32);
  const Context context = arrays.context(needed.workspace_bytes);
  unlocked([&] { gather_sort(pairs, {rows.view, ids.view, places.view}, context); });
  return nb::make_tuple(rows.array, ids.array, places.array);
}

nb::object unsort(nb::handle x, nb::handle inv_order) {
  Arrays arrays;
  const TensorView rows = arrays.view("x", x);
  const TensorView places = arrays.view("inv_order", inv_order, kIndices);
  const Arrays::Result y = arrays.result(unsorted_shape(rows.shape, places.shape), rows.dtype);
  void* stream = arrays.stream();
  unlocked([&] { scatter_unsort(rows, places, y.view, stream); });
  return y.array;
}

}  // namespace

void bind_gather(nb::module_& module) {
  define(module, "gather_qmm", qmm);
  define(module, "fused_gate_qmv_silu_mul", fused_gate);
  define(module, "gather_sort", sort);
  define(module, "scatter_unsort", unsort);
}

}  // namespace switchglu::python
