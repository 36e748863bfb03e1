// Experts with a fused `gate_up` tensor. The family says whether gate's half comes first, or the
// rows of the two are interleaved.
//
//                   gate_up              down
//     plain         [E, 2I, H]           [E, H, I]            floats, or FP8 with block scales
//     transposed    [E, H, 2I]           [E, I, H]            likewise
//     MXFP4         [E, 2I, H / 32, 16]  [E, H, I / 32, 16]   bytes, with a scale for each 16
//     NVFP4         [E, H / 2, 2I]       [E, I / 2, H]        bytes, with a scale for each 8
//
// The two shapes together tell plain from transposed. ModelOpt's NVFP4 may be either. Without a
// gate the shapes cannot tell, so up is [E, I, H].

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codec_list.h"
#include "ops/backend.h"

namespace switchglu::importers {
namespace {

constexpr int kMxfp4Group = Mxfp4::kGroupSizes.front();
constexpr int kNvfp4Group = Nvfp4::kGroupSizes.front();

/// Takes `rows` from [E, rows], or [E, rows, ...] with the rest as one row, or the transpose of [E,
/// rows, n].
Part take(const Part& part, const Rows& rows, bool is_transposed = false) {
  if (!part) return part;
  const std::int64_t experts = part->shape[0];
  const std::int64_t all_rows = part->shape[is_transposed ? 2 : 1];
  const std::int64_t columns = part->shape.elements() / experts / all_rows;
  const std::int64_t row_step = is_transposed ? 1 : columns;
  const auto size = static_cast<int>(size_of(part->dtype));
  const auto stride = static_cast<std::int64_t>(part->bytes()) / experts;
  const std::byte* first = bytes_of(part) + rows.first * row_step * size;

  TensorView view{first, part->dtype, {experts, rows.count}, part->device};
  if (part->shape.rank() > 2) view.shape.push_back(columns);
  if (!is_transposed && rows.step == 1)
    return {.name = part.name, .tensor = view, .stride = stride};
  return {
      part.name, view, [=](std::int64_t expert, std::byte* to) {
        const std::byte* from = first + expert * stride;
        const std::int64_t row_stride = rows.step * row_step * size;
        convert(
            view.device,
            is_transposed
                ? CopyStrided{{rows.count, columns}, size, from, row_stride, all_rows * size, to}
                : CopyStrided::of_rows(rows.count, columns * size, from, row_stride, to,
                                       columns * size));
      }};
}

/// The tensors of gate and up, or of down.
class Stack {
 public:
  Stack(const Weights& weights, const FusedNames::Stack& names)
      : weight_(find_part(weights, names.weight)),
        scales_(find_part(weights, names.scales)),
        global_scale_(find_part(weights, names.global_scale)),
        bias_(find_part(weights, names.bias)) {
    if (is_mxfp4()) {
      require(weight_, {DType::kUInt8}, 4);
      require(scales_, kExponents, 3);
      const Shape& groups = scales_->shape;
      check_shape(weight_, {groups[0], groups[1], groups[2], kMxfp4Group / 2}, scales_);
      shape_ = {groups[0], groups[1], groups[2] * kMxfp4Group};
    } else if (global_scale_) {
      require(weight_, {DType::kUInt8}, 3);
      const Shape groups = require(scales_, {DType::kE4M3}, 3)->shape;
      const bool is_along_rows = groups[1] == weight_->shape[1];
      const auto with = [&](int count) {
        return is_along_rows ? Shape{groups[0], groups[1], groups[2] * count}
                             : Shape{groups[0], groups[1] * count, groups[2]};
      };
      check_shape(weight_, with(kNvfp4Group / 2), scales_);
      shape_ = with(kNvfp4Group);
    } else {
      const bool is_fp8 = scales_ || (weight_ && weight_->dtype == DType::kE4M3);
      shape_ = (is_fp8 ? require(weight_, {DType::kE4M3}, 3) : require(weight_, kFloats, 3))->shape;
    }
  }

  [[nodiscard]] const Part& weight() const { return weight_; }
  [[nodiscard]] bool has_bias() const { return static_cast<bool>(bias_); }
  /// Returns the shape as it is stored, but in weights.
  [[nodiscard]] const Shape& shape() const { return shape_; }

  [[nodiscard]] Module module(const Rows& rows, bool is_transposed, const Scheme& scheme) const {
    const int row_axis = is_transposed ? 2 : 1;
    if (weight_->shape[row_axis] != shape_[row_axis]) {
      refuse("{} has groups along its outputs: expected them along its inputs", weight_.name);
    }
    check_shape(bias_, {shape_[0], shape_[row_axis]}, weight_);
    Module module{.weight = take(weight_, rows, is_transposed),
                  .bias = take(bias_, rows),
                  .global_scale = global_scale_,
                  .global = Module::Global::kFactor};
    if (is_float(weight_->dtype)) return module;

    if (weight_->dtype == DType::kE4M3) {
      set_fp8_scales(module, scales_, weight_, rows, is_transposed, scheme);
    } else {
      module.scales = take(scales_, rows, is_transposed);
      module.format = make_format(is_mxfp4() ? Mxfp4::kMode : Nvfp4::kMode, 0, 0, scales_->dtype);
      module.columns = shape_[3 - row_axis];
    }
    return module;
  }

 private:
  [[nodiscard]] bool is_mxfp4() const { return weight_.name.ends_with("blocks"); }

  Part weight_, scales_, global_scale_, bias_;
  Shape shape_;
};

}  // namespace

std::array<Module, 3> from_fused_gate_up(const Weights& weights, const FusedNames& names,
                                         const Config& config) {
  const Stack gate_up(weights, names.gate_up);
  const Stack down(weights, names.down);
  const bool is_interleaved =
      names.has_gate && config.is_interleaved(gate_up.weight().name, gate_up.has_bias());

  const bool is_transposed = names.has_gate && gate_up.shape()[1] == down.shape()[2];
  const std::int64_t experts = down.shape()[0];
  const std::int64_t hidden_size = down.shape()[is_transposed ? 2 : 1];
  const std::int64_t intermediate_size = down.shape()[is_transposed ? 1 : 2];
  const std::int64_t rows = (names.has_gate ? 2 : 1) * intermediate_size;
  const Shape expected =
      is_transposed ? Shape{experts, hidden_size, rows} : Shape{experts, rows, hidden_size};
  check_shape({gate_up.weight().name, TensorView{.shape = gate_up.shape()}}, expected,
              down.weight());

  const Scheme scheme = config.scheme();
  const auto half = [&](int index) {
    return gate_up.module(Half{index, is_interleaved}.rows(intermediate_size), is_transposed,
                          scheme);
  };
  return {half(0), half(names.has_gate ? 1 : 0), down.module({hidden_size}, is_transposed, scheme)};
}

}  // namespace switchglu::importers
