#include "ops/gather_qmm.h"

#include <algorithm>
#include <utility>

#include "core/refuse.h"
#include "ops/backend.h"
#include "ops/operands.h"
#include "ops/quantized.h"
#include "switchglu/gather.h"

namespace switchglu {
namespace {

/// The names that an operator's messages give its arguments.
struct Names {
  PartNames w;
  std::string_view rhs;
};
constexpr Names kQmmNames{{"w"}, "rhs_indices"};
constexpr Names kGateNames{{"gate_w", "gate_s", "gate_b"}, "indices"};

/// A GEMM whose shapes and types are sound. It still lacks its memory.
struct Described {
  UnpackedGemm gemm;
  Shape shape;
};

Shape batch_of(std::string_view name, const Shape& shape) {
  if (shape.rank() < 2) {
    refuse("{} has shape {}: expected at least two dimensions", name, to_string(shape));
  }
  return without_last(without_last(shape));
}

/// Returns the format, with what the caller leaves open taken from the shapes. Weights in the
/// default format also fit an x of half or twice the right width, as another format, so that
/// reading needs to be asked for.
Format format_for(const GatherQmm& call, const PartNames& names) {
  const std::int64_t columns = call.x.shape[-1];
  const std::int64_t code_bits = call.w.codes.shape[-1] * kWordBits;
  const std::int64_t groups = call.w.scales.shape[-1];
  Quantization config = call.how;
  if (groups == 0 || columns % groups != 0 || code_bits % columns != 0 ||
      code_bits / columns > kWordBits || (config.bits && code_bits / columns != *config.bits)) {
    refuse("{} has shape {} and {} has shape {}, which do not hold the {} columns of x{}",
           names.codes, to_string(call.w.codes.shape), names.scales, to_string(call.w.scales.shape),
           columns, config.bits ? fmt::format(" with bits={}", *config.bits) : "");
  }
  if (!config.bits && !config.group_size) {
    const Format usual = format_of(config, call.w.scales.dtype);
    const int bits = usual.info().bits;
    if (code_bits == groups * usual.group_size * bits && code_bits != columns * bits) {
      refuse(
          "the format is ambiguous: {} holds {} columns with bits={}, but x has {}. Give bits or "
          "group_size if that x is right",
          names.codes, code_bits / bits, bits, columns);
    }
  }
  if (!config.bits) config.bits = static_cast<int>(code_bits / columns);
  if (!config.group_size) config.group_size = static_cast<int>(columns / groups);
  return format_of(config, call.w.scales.dtype);
}

MatrixSpec spec_of(const GatherQmm& call, const PartNames& names) {
  const Shape& codes = call.w.codes.shape;
  const std::int64_t experts = batch_of(names.codes, codes).elements();
  const std::int64_t columns = call.x.shape[-1];
  batch_of(names.scales, call.w.scales.shape);
  if (codes.elements() == 0 || columns == 0) {
    refuse("{} has shape {} and x has shape {}: expected weights, and columns to multiply them by",
           names.codes, to_string(codes), to_string(call.x.shape));
  }
  if (experts > kMaxExperts || std::max(codes[-2], columns) > kMaxWidth) {
    refuse("{} holds {} matrices of {} x {}: expected at most {}, of at most {} rows and columns",
           names.codes, experts, codes[-2], columns, kMaxExperts, kMaxWidth);
  }
  const Format format = format_for(call, names);
  check_parts(call.w, names, with_last(without_last(codes), columns), format);
  return {format, experts, codes[-2], columns};
}

/// Broadcasts the two sides' leading dimensions, and returns the result's.
Shape broadcast_batches(Broadcast& broadcast, const Shape& left, const Shape& right) {
  const int rank = std::max(left.rank(), right.rank());
  if (rank > Broadcast::kMaxAxes) {
    refuse("the indices have {} dimensions: expected at most {}", rank, Broadcast::kMaxAxes);
  }
  const auto extent = [](const Shape& shape, int axis) {
    return -axis <= shape.rank() ? shape[axis] : 1;
  };
  Shape batch;
  for (int axis = -rank; axis < 0; ++axis) {
    const std::int64_t a = extent(left, axis);
    const std::int64_t b = extent(right, axis);
    if (a != b && a != 1 && b != 1) {
      refuse("x's matrices are indexed in shape {} and w's in shape {}, which do not broadcast",
             to_string(left), to_string(right));
    }
    batch.push_back(a == 1 ? b : a);
  }
  unsigned left_stride = 1;
  unsigned right_stride = 1;
  for (int axis = -1; axis >= -rank; --axis) {
    if (batch[axis] == 1) continue;
    const auto step = [&](unsigned& stride, const Shape& shape) {
      const auto own = static_cast<unsigned>(extent(shape, axis));
      return own == 1 ? 0 : std::exchange(stride, stride * own);
    };
    broadcast.x.strides[broadcast.axes] = step(left_stride, left);
    broadcast.w.strides[broadcast.axes] = step(right_stride, right);
    broadcast.extents[broadcast.axes++] = static_cast<unsigned>(batch[axis]);
  }
  return batch;
}

Described describe(const GatherQmm& call, const Names& names) {
  const auto& [x, w, config, lhs, rhs] = call;
  check_float("x", x.dtype);
  const Shape x_batch = batch_of("x", x.shape);
  const MatrixSpec spec = spec_of(call, names.w);
  count_of("x", without_last(x.shape).elements(), "rows");
  Broadcast broadcast{.x = {lhs ? ids_of("lhs_indices", *lhs) : Ids{},
                            count_of("x", x_batch.elements(), "matrices")},
                      .w = {rhs ? ids_of(names.rhs, *rhs) : Ids{}, static_cast<int>(spec.experts)},
                      .matrix_rows = static_cast<unsigned>(x.shape[-2])};
  const Shape batch = broadcast_batches(broadcast, lhs ? lhs->shape : x_batch,
                                        rhs ? rhs->shape : batch_of(names.w.codes, w.codes.shape));
  const Shape rows = with_last(batch, x.shape[-2]);
  if (x_batch.elements() == 0 && rows.elements() > 0) {
    refuse("x has shape {}, so lhs_indices has no matrix to choose", to_string(x.shape));
  }
  return {{.spec = spec,
           .weights = stored_matrix(w, config, spec.format),
           .broadcast = broadcast,
           .rows = count_of("the result", rows.elements(), "rows"),
           .dtype = x.dtype,
           .x = x.data},
          with_last(rows, spec.rows)};
}

/// The sorted form's indices lose their last dimension, lest they broadcast against x's first.
GatherQmm as_gather_qmm(const FusedGate& fused) {
  const Shape& x = fused.x.shape;
  TensorView indices = fused.indices;
  const bool is_sorted = x.rank() == 3 && x[1] == 1 &&
                         (indices.shape == Shape{x[0]} || indices.shape == Shape{x[0], 1});
  if (is_sorted) {
    indices.shape = {x[0]};
  } else if (indices.shape.rank() == 0 || x.rank() < 3 ||
             without_last(x) != with_last(with_last(without_last(indices.shape), 1), 1)) {
    refuse(
        "x has shape {} and indices has shape {}: expected [..., 1, 1, K] and [..., T], or if "
        "sorted [M, 1, K] and [M] or [M, 1]",
        to_string(x), to_string(indices.shape));
  }
  return {.x = fused.x, .w = fused.gate, .how = fused.how, .rhs_indices = indices};
}

Described describe(const FusedGate& fused, const GatherQmm& call) {
  Described described = describe(call, kGateNames);
  const Shape& up = fused.x_up.shape;
  const Shape& plain = described.shape;
  if (plain.rank() != 3 || up != Shape{plain[0], 1, 1, plain[2]}) check_shape("x_up", up, plain);
  check_like("x_up", fused.x_up.dtype, "x", fused.x.dtype);
  described.shape = up;
  described.gemm.up = fused.x_up.data;
  return described;
}

Needs needs_of(const Described& described, Device device) {
  return {described.shape, backend_for(device).workspace_bytes(&described.gemm)};
}

void run(const GatherQmm& call, const Names& names, Described described, const Operands& operands,
         const Context& context, const Options& options) {
  check_like("y", operands.result.dtype, "x", call.x.dtype);
  operands.check_input("x", call.x);
  for_each_part(call.w, names.w, [&](std::string_view name, const TensorView& part) {
    operands.check_input(name, part);
  });
  if (call.lhs_indices) operands.check_input("lhs_indices", *call.lhs_indices);
  if (call.rhs_indices) operands.check_input(names.rhs, *call.rhs_indices);
  operands.check_result(described.shape);

  const Backend& backend = backend_for(operands.device);
  UnpackedGemm& gemm = described.gemm;
  if (gemm.rows == 0) return;
  void* workspace = get_workspace(context, backend.workspace_bytes(&gemm));
  gemm.y = operands.result.data;
  backend.run(gemm, {context.stream, workspace, options});
}

}  // namespace

Needs needs(const GatherQmm& call) { return needs_of(describe(call, kQmmNames), call.x.device); }

void gather_qmm(const GatherQmm& call, const MutableTensorView& y, const Context& context,
                const Options& options) {
  run(call, kQmmNames, describe(call, kQmmNames), {"y", y, "x", call.x.device}, context, options);
}

Needs needs(const FusedGate& call) {
  return needs_of(describe(call, as_gather_qmm(call)), call.x.device);
}

void fused_gate_qmv_silu_mul(const FusedGate& call, const MutableTensorView& y,
                             const Context& context, const Options& options) {
  const GatherQmm gate = as_gather_qmm(call);
  const Described described = describe(call, gate);
  const Operands operands{"y", y, "x", call.x.device};
  operands.check_input("x_up", call.x_up);
  run(gate, kGateNames, described, operands, context, options);
}

}  // namespace switchglu
