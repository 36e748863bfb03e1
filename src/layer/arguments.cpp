#include "layer/arguments.h"

#include "core/refuse.h"
#include "layer/operands.h"

namespace switchglu {

std::int64_t Arguments::tokens() const { return without_last(indices.shape).elements(); }

void check_arguments(const Arguments& arguments, const Signature& signature) {
  const auto& [x, indices, scores, y] = arguments;
  if (indices.shape.rank() == 0) refuse("indices has shape []: expected [..., top_k]");
  ids_of("indices", indices);
  if (scores) check_float("scores", scores->dtype);
  check_like("y", y.dtype, "x", x.dtype);

  const Shape& pairs = indices.shape;
  const Shape tokens = without_last(pairs);
  const bool x_per_pair = signature.takes_x_per_pair && arguments.x_per_pair();
  const Shape x_shape = with_last(x_per_pair ? pairs : tokens, signature.in_features);
  if (x.shape != x_shape) {
    refuse("x has shape {}: expected {} for indices of shape {} and a layer of {} inputs",
           to_string(x.shape), to_string(x_shape), to_string(pairs), signature.in_features);
  }
  const Operands operands{"y", y, "the layer", signature.device};
  operands.check_input("x", x, x_shape);
  operands.check_input("indices", indices, pairs);
  if (scores) operands.check_input("scores", *scores, pairs);
  operands.check_result(with_last(scores ? tokens : pairs, signature.out_features));
}

}  // namespace switchglu
