
#include "ops/activation.h"

#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/operands.h"
#include "switchglu/gated.h"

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
  if (!activation.has_gate()) refuse("{} is not a gated activation", to_string(activation.kind));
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
  const std::int64_t columns = options.interleaved ? count : y_shape[-1];
  backend.run(GatedActivation{.activation = activation,
                              .dtype = gate_up.dtype,
                              .interleaved = options.interleaved,
                              .rows = count / columns,
                              .columns = columns,
                              .gate_up = gate_up.data,
                              .y_gradient = y_gradient == nullptr ? nullptr : y_gradient->data,
                              .out = out.data},
              {.stream = options.stream, .options = {.max_isa = options.max_isa}});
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

Activation::Kind Activation::parse(std::string_view name) {
  for (const Kind kind :
       {Kind::kSwiGLU, Kind::kGeGLU, Kind::kClippedSwiGLU, Kind::kClampedSwiGLU, Kind::kRelu2}) {
    if (name == to_string(kind)) return kind;
  }
  refuse("unknown activation '{}': expected swiglu, geglu, clipped_swiglu, clamped_swiglu or relu2",
         name);
}

std::string_view to_string(Activation::Kind kind) {
  switch (kind) {
    case Activation::Kind::kSwiGLU: return "swiglu";
    case Activation::Kind::kGeGLU: return "geglu";
    case Activation::Kind::kClippedSwiGLU: return "clipped_swiglu";
    case Activation::Kind::kClampedSwiGLU: return "clamped_swiglu";
    case Activation::Kind::kRelu2: return "relu2";
  }
  return "unknown";
}

void check_activation(const Activation& activation) {
  if (has_alpha(activation.kind) && !std::isfinite(activation.alpha)) {
    refuse("swiglu_alpha is {}: expected a finite number", activation.alpha);
  }
  if (has_limit(activation.kind) && (!std::isfinite(activation.limit) || activation.limit <= 0)) {
    refuse("swiglu_limit is {}: expected a finite number above 0", activation.limit);
  }
}

}  // namespace switchglu
