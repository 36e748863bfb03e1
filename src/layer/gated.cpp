#include "switchglu/gated.h"

#include "backend/gating.h"
#include "core/refuse.h"
#include "formats/activate.h"
#include "layer/backends.h"
#include "layer/operands.h"

namespace switchglu {
namespace {

Shape halved(const Shape& gate_up) {
  if (gate_up.rank() == 0 || gate_up[-1] % 2 != 0) {
    refuse("gate_up has shape {}: expected an even last dimension", to_string(gate_up));
  }
  return with_last(without_last(gate_up), gate_up[-1] / 2);
}

/// `y_gradient` is null in the forward pass.
void run(const Activation& activation, const TensorView& gate_up, const TensorView* y_gradient,
         const MutableTensorView& out, const GateOptions& options) {
  check_activation(activation);
  check_float("gate_up", gate_up.dtype);
  const Shape y_shape = halved(gate_up.shape);
  const Operands operands{y_gradient == nullptr ? "y" : "gradient", out, "gate_up", gate_up.device};
  operands.check_input("gate_up", gate_up);
  if (y_gradient != nullptr) {
    check_like("y_gradient", y_gradient->dtype, "gate_up", gate_up.dtype);
    operands.check_input("y_gradient", *y_gradient, y_shape);
  }
  check_like(operands.result_name, out.dtype, "gate_up", gate_up.dtype);
  operands.check_result(y_gradient == nullptr ? y_shape : gate_up.shape);

  const Backend& backend = backend_for(gate_up.device);
  const std::int64_t count = y_shape.elements();
  if (count == 0) return;
  // Interleaved rows are one long row.
  const std::int64_t width = options.interleaved ? count : y_shape[-1];
  backend.run(Gating{.activation = activation,
                     .dtype = gate_up.dtype,
                     .interleaved = options.interleaved,
                     .rows = count / width,
                     .width = width,
                     .gate_up = gate_up.data,
                     .y_gradient = y_gradient == nullptr ? nullptr : y_gradient->data,
                     .out = out.data,
                     .stream = options.stream,
                     .max_isa = options.max_isa});
}

}  // namespace

void gated_activation(const Activation& activation, const TensorView& gate_up,
                      const MutableTensorView& y, const GateOptions& options) {
  run(activation, gate_up, nullptr, y, options);
}

void gated_activation_backward(const Activation& activation, const TensorView& gate_up,
                               const TensorView& y_gradient, const MutableTensorView& gradient,
                               const GateOptions& options) {
  run(activation, gate_up, &y_gradient, gradient, options);
}

}  // namespace switchglu
