#include <algorithm>
#include <utility>

#include "backend/gather.h"
#include "core/refuse.h"
#include "layer/backends.h"
#include "layer/operands.h"
#include "layer/quantized.h"
#include "switchglu/gather.h"

namespace switchglu {
namespace {

/// What an operator calls its arguments.
struct Names {
  PartNames w;
  std::string_view rhs;
};
constexpr Names kQmmNames{{"w"}, "rhs_indices"};
constexpr Names kGateNames{{"gate_w", "gate_s", "gate_b"}, "indices"};

/// A product whose shapes and types are sound. It still lacks its memory.
struct Described {
  Gather gather;
  Shape shape;
};

Shape batch_of(std::string_view name, const Shape& shape) {
  if (shape.rank() < 2) {
    refuse("{} has shape {}: expected at least two dimensions", name, to_string(shape));
  }
  return without_last(without_last(shape));
}

/// `how`, with what it leaves open taken from the shapes. Weights in the default format also fit
/// an x of half or twice the right width, as another format, so that reading needs to be asked for.
Format format_for(const GatherQmm& product, const PartNames& names) {
  const std::int64_t columns = product.x.shape[-1];
  const std::int64_t code_bits = product.w.codes.shape[-1] * kWordBits;
  const std::int64_t groups = product.w.scales.shape[-1];
  Quantization how = product.how;
  if (groups == 0 || columns % groups != 0 || code_bits % columns != 0 ||
      code_bits / columns > kWordBits || (how.bits && code_bits / columns != *how.bits)) {
    refuse("{} has shape {} and {} has shape {}, which do not hold the {} columns of x{}",
           names.codes, to_string(product.w.codes.shape), names.scales,
           to_string(product.w.scales.shape), columns,
           how.bits ? fmt::format(" with bits={}", *how.bits) : "");
  }
  if (!how.bits && !how.group_size) {
    const Format usual = format_of(how, product.w.scales.dtype);
    const int bits = usual.info().bits;
    if (code_bits == groups * usual.group_size * bits && code_bits != columns * bits) {
      refuse(
          "the format is ambiguous: {} holds {} columns with bits={}, but x has {}. Give bits or "
          "group_size if that x is right",
          names.codes, code_bits / bits, bits, columns);
    }
  }
  if (!how.bits) how.bits = static_cast<int>(code_bits / columns);
  if (!how.group_size) how.group_size = static_cast<int>(columns / groups);
  return format_of(how, product.w.scales.dtype);
}

MatrixSpec spec_of(const GatherQmm& product, const PartNames& names) {
  const Shape& codes = product.w.codes.shape;
  const std::int64_t experts = batch_of(names.codes, codes).elements();
  const std::int64_t columns = product.x.shape[-1];
  batch_of(names.scales, product.w.scales.shape);
  if (codes.elements() == 0 || columns == 0) {
    refuse("{} has shape {} and x has shape {}: expected weights, and columns to multiply them by",
           names.codes, to_string(codes), to_string(product.x.shape));
  }
  if (experts > kMaxExperts || std::max(codes[-2], columns) > kMaxWidth) {
    refuse("{} holds {} matrices of {} x {}: expected at most {}, of at most {} rows and columns",
           names.codes, experts, codes[-2], columns, kMaxExperts, kMaxWidth);
  }
  const Format format = format_for(product, names);
  check_parts(product.w, names, with_last(without_last(codes), columns), format);
  return {format, experts, codes[-2], columns};
}

/// Fills in how the two sides' leading dimensions meet, and returns the result's.
Shape meet(Broadcast& broadcast, const Shape& left, const Shape& right) {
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

Described describe(const GatherQmm& product, const Names& names) {
  const auto& [x, w, how, lhs, rhs] = product;
  check_float("x", x.dtype);
  const Shape x_batch = batch_of("x", x.shape);
  const MatrixSpec spec = spec_of(product, names.w);
  count_of("x", without_last(x.shape).elements(), "rows");
  Broadcast broadcast{.x = {lhs ? ids_of("lhs_indices", *lhs) : Ids{},
                            count_of("x", x_batch.elements(), "matrices")},
                      .w = {rhs ? ids_of(names.rhs, *rhs) : Ids{}, static_cast<int>(spec.experts)},
                      .matrix_rows = static_cast<unsigned>(x.shape[-2])};
  const Shape batch = meet(broadcast, lhs ? lhs->shape : x_batch,
                           rhs ? rhs->shape : batch_of(names.w.codes, w.codes.shape));
  const Shape rows = with_last(batch, x.shape[-2]);
  if (x_batch.elements() == 0 && rows.elements() > 0) {
    refuse("x has shape {}, so lhs_indices has no matrix to choose", to_string(x.shape));
  }
  return {{.spec = spec,
           .weights = stored_matrix(w, how, spec.format),
           .broadcast = broadcast,
           .rows = count_of("the result", rows.elements(), "rows"),
           .dtype = x.dtype,
           .x = x.data},
          with_last(rows, spec.rows)};
}

/// The sorted form's indices lose their last dimension, lest they broadcast against x's first.
GatherQmm product_of(const FusedGate& fused) {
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

Described describe(const FusedGate& fused, const GatherQmm& product) {
  Described described = describe(product, kGateNames);
  const Shape& up = fused.x_up.shape;
  const Shape& plain = described.shape;
  if (plain.rank() != 3 || up != Shape{plain[0], 1, 1, plain[2]}) check_shape("x_up", up, plain);
  check_like("x_up", fused.x_up.dtype, "x", fused.x.dtype);
  described.shape = up;
  described.gather.up = fused.x_up.data;
  return described;
}

Needs needs_of(const Described& described, Device device) {
  return {described.shape, backend_for(device).workspace_bytes(described.gather)};
}

void run(const GatherQmm& product, const Names& names, Described described,
         const Operands& operands, const Context& context, const Options& options) {
  check_like("y", operands.result.dtype, "x", product.x.dtype);
  operands.check_input("x", product.x);
  for_each_part(product.w, names.w, [&](std::string_view name, const TensorView& part) {
    operands.check_input(name, part);
  });
  if (product.lhs_indices) operands.check_input("lhs_indices", *product.lhs_indices);
  if (product.rhs_indices) operands.check_input(names.rhs, *product.rhs_indices);
  operands.check_result(described.shape);

  const Backend& backend = backend_for(operands.device);
  Gather& gather = described.gather;
  if (gather.rows == 0) return;
  check_workspace(context, backend.workspace_bytes(gather));
  gather.y = operands.result.data;
  gather.workspace = context.workspace;
  gather.stream = context.stream;
  gather.max_isa = options.max_isa;
  backend.run(gather);
}

}  // namespace

Needs needs(const GatherQmm& product) {
  return needs_of(describe(product, kQmmNames), product.x.device);
}

void gather_qmm(const GatherQmm& product, const MutableTensorView& y, const Context& context,
                const Options& options) {
  run(product, kQmmNames, describe(product, kQmmNames), {"y", y, "x", product.x.device}, context,
      options);
}

Needs needs(const FusedGate& product) {
  return needs_of(describe(product, product_of(product)), product.x.device);
}

void fused_gate_qmv_silu_mul(const FusedGate& product, const MutableTensorView& y,
                             const Context& context, const Options& options) {
  const GatherQmm gate = product_of(product);
  const Described described = describe(product, gate);
  const Operands operands{"y", y, "x", product.x.device};
  operands.check_input("x_up", product.x_up);
  run(gate, kGateNames, described, operands, context, options);
}

}  // namespace switchglu
