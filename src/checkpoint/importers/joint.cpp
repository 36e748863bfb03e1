// Experts with gate and up in one tensor, gate's half first. In gpt-oss their rows take turns.
//
//                   gate_up              down
//     plain         [E, 2I, H]           [E, H, I]            floats, or FP8 with block scales
//     transposed    [E, H, 2I]           [E, I, H]            likewise
//     MXFP4         [E, 2I, H / 32, 16]  [E, H, I / 32, 16]   bytes, with a scale for each 16
//
// The two shapes together tell plain from transposed.

#include "checkpoint/importers/importers.h"
#include "core/refuse.h"
#include "formats/codec_list.h"

namespace switchglu::importers {
namespace {

constexpr int kMxfp4Group = Mxfp4::kGroupSizes.front();

/// `count` rows of each expert's matrix: `first`, `first + step` and so on.
struct Rows {
  std::int64_t count, first, step;
};

/// From [E, rows], or [E, rows, ...] with the rest as one row, or the transpose of [E, rows, n].
Part take(const Part& part, const Rows& rows, bool is_transposed = false) {
  if (!part) return part;
  const std::int64_t experts = part->shape[0];
  const std::int64_t all_rows = part->shape[is_transposed ? 2 : 1];
  const std::int64_t columns = part->shape.elements() / experts / all_rows;
  const std::int64_t row_step = is_transposed ? 1 : columns;
  const std::size_t size = size_of(part->dtype);
  const Strided from{bytes_of(part) + rows.first * row_step * size, size, rows.step * row_step,
                     is_transposed ? all_rows : 1};
  const auto stride = static_cast<std::int64_t>(part->bytes()) / experts;

  TensorView view{from.data, part->dtype, {experts, rows.count}};
  if (part->shape.rank() > 2) view.shape.push_back(columns);
  if (!is_transposed && rows.step == 1)
    return {.name = part.name, .tensor = view, .stride = stride};
  view.data = nullptr;
  return {part.name, view, [=](std::int64_t expert, std::byte* to) {
            Strided matrix = from;
            matrix.data += expert * stride;
            matrix.copy(rows.count, columns, to);
          }};
}

/// The tensors of gate and up, or of down.
class Stack {
 public:
  Stack(const Weights& weights, const JointNames::Stack& names)
      : weight_(find_part(weights, names.weight)),
        scales_(find_part(weights, names.scales)),
        bias_(find_part(weights, names.bias)) {
    if (is_mxfp4()) {
      require(weight_, {DType::kUInt8}, 4);
      require(scales_, {DType::kUInt8, DType::kE8M0}, 3);
      const Shape& groups = scales_->shape;
      check_shape(weight_, {groups[0], groups[1], groups[2], kMxfp4Group / 2}, scales_);
    } else if (scales_ || (weight_ && weight_->dtype == DType::kE4M3)) {
      require(weight_, {DType::kE4M3}, 3);
      require(scales_, kBlockScaleTypes, 3);
    } else {
      require(weight_, kFloats, 3);
    }
  }

  [[nodiscard]] const Part& weight() const { return weight_; }
  [[nodiscard]] bool has_bias() const { return static_cast<bool>(bias_); }
  /// In weights, as stored.
  [[nodiscard]] Shape shape() const {
    const Shape& shape = weight_->shape;
    return {shape[0], shape[1], shape[2] * (is_mxfp4() ? kMxfp4Group : 1)};
  }

  [[nodiscard]] Module module(const Rows& rows, bool is_transposed, const Scheme& scheme) const {
    if (is_mxfp4() && is_transposed) refuse("{} is transposed, which MXFP4 never is", weight_.name);
    check_shape(bias_, {shape()[0], shape()[is_transposed ? 2 : 1]}, weight_);
    Module module{.weight = take(weight_, rows, is_transposed), .bias = take(bias_, rows)};
    if (!scales_) return module;
    module.weight = as_words(module.weight);
    module.scales = is_mxfp4() ? take(scales_, rows) : block_scales(rows, is_transposed, scheme);
    module.mode = is_mxfp4() ? Mxfp4::kMode : Fp8::kMode;
    return module;
  }

 private:
  [[nodiscard]] bool is_mxfp4() const { return weight_.name.ends_with("blocks"); }

  [[nodiscard]] Part block_scales(const Rows& rows, bool is_transposed,
                                  const Scheme& scheme) const {
    const Shape& blocks = scales_->shape;
    check_shape(scales_, {shape()[0], blocks[1], blocks[2]}, weight_);
    const auto block_along = [&](int axis) {
      return solve_block(shape()[axis], blocks[axis],
                         axis == 1 ? scheme.block_rows : scheme.block_columns, scales_, weight_);
    };
    const int across = is_transposed ? 1 : 2;
    const Groups groups({blocks[0], rows.count}, shape()[across], block_along(across), scales_);
    return groups.spread(scales_.name, DType::kFloat32,
                         [=, view = *scales_, height = block_along(3 - across)](
                             std::int64_t expert, std::int64_t row, std::int64_t block) {
                           const std::int64_t band = (rows.first + row * rows.step) / height;
                           const std::int64_t line =
                               expert * view.shape[1] + (is_transposed ? block : band);
                           return read_float(view.data, view.dtype,
                                             line * view.shape[2] + (is_transposed ? band : block));
                         });
  }

  Part weight_, scales_, bias_;
};

}  // namespace

std::array<Module, 3> from_joint(const Weights& weights, const JointNames& names,
                                 const Config& config) {
  const Stack gate_up(weights, names.gate_up);
  const Stack down(weights, names.down);
  const bool is_interleaved = config.family() == "gpt_oss";
  // Biases mark gpt-oss's relatives, which may order their rows either way.
  if (config.family().empty() || (gate_up.has_bias() && !is_interleaved)) {
    refuse("{} holds both gate and up, in an order that is not known for the model_type '{}'",
           gate_up.weight().name, config.family());
  }

  const bool is_transposed = gate_up.shape()[1] == down.shape()[2];
  const std::int64_t experts = down.shape()[0];
  const std::int64_t hidden = down.shape()[is_transposed ? 2 : 1];
  const std::int64_t width = down.shape()[is_transposed ? 1 : 2];
  const Shape expected =
      is_transposed ? Shape{experts, hidden, 2 * width} : Shape{experts, 2 * width, hidden};
  check_shape({gate_up.weight().name, TensorView{.shape = gate_up.shape()}}, expected,
              down.weight());

  const Scheme scheme = config.scheme();
  const int step = is_interleaved ? 2 : 1;
  return {gate_up.module({width, 0, step}, is_transposed, scheme),
          gate_up.module({width, is_interleaved ? 1 : width, step}, is_transposed, scheme),
          down.module({hidden, 0, 1}, is_transposed, scheme)};
}

}  // namespace switchglu::importers
