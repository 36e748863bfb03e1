#include "checkpoint/joint.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "checkpoint/finite.h"
#include "core/refuse.h"
#include "formats/make_format.h"
#include "switchglu/plan.h"

namespace switchglu {
namespace {

const TensorView* find_floats(const Weights& weights, const std::string& name) {
  const auto found = weights.find(name);
  if (found == weights.end()) return nullptr;
  if (!is_float(found->second.dtype)) {
    refuse("{} is {}: expected float32, float16 or bfloat16", name, to_string(found->second.dtype));
  }
  return &found->second;
}

const TensorView& find_stack(const Weights& weights, const std::string& name) {
  const TensorView* tensor = find_floats(weights, name);
  if (tensor == nullptr) refuse("{} is missing", name);
  const Shape& shape = tensor->shape;
  if (shape.rank() != 3 || shape.elements() == 0 || shape[0] > kMaxExperts ||
      std::max(shape[1], shape[2]) > kMaxWidth) {
    refuse("{} has shape {}: expected 1 to {} matrices, each side from 1 to {}", name,
           to_string(shape), kMaxExperts, kMaxWidth);
  }
  return *tensor;
}

/// A matrix in memory, whose rows and columns are so many elements apart.
struct Strided {
  const std::byte* data;
  std::int64_t row_step, column_step;
};

template <class Element>
void copy_matrix(const Strided& from, std::int64_t rows, std::int64_t columns, std::byte* to) {
  constexpr std::int64_t kBand = 32;  // of rows, whose lines stay in the cache
  for (std::int64_t band = 0; band < rows; band += kBand) {
    for (std::int64_t column = 0; column < columns; ++column) {
      for (std::int64_t row = band; row < std::min(band + kBand, rows); ++row) {
        std::memcpy(to + (row * columns + column) * sizeof(Element),
                    from.data + (row * from.row_step + column * from.column_step) * sizeof(Element),
                    sizeof(Element));
      }
    }
  }
}

/// Gives each expert's `part`, [rows, columns], from its share of `tensor`. `first` is an offset.
void take_part(StoredProjection& projection, const std::byte* StoredMatrix::* part,
               const TensorView& tensor, std::int64_t columns, std::int64_t first,
               std::int64_t row_step, std::int64_t column_step) {
  const std::int64_t experts = projection.spec.experts;
  const std::int64_t rows = projection.spec.rows;
  const auto size = static_cast<std::int64_t>(size_of(tensor.dtype));
  const bool is_in_order = row_step == columns && column_step == 1;
  std::byte* copies =
      is_in_order ? nullptr : projection.add_storage(experts * rows * columns * size);
#pragma omp parallel for if (!is_in_order)
  for (std::int64_t expert = 0; expert < experts; ++expert) {
    const std::byte* data = static_cast<const std::byte*>(tensor.data) +
                            (tensor.shape.elements() / experts * expert + first) * size;
    if (!is_in_order) {
      std::byte* to = copies + expert * rows * columns * size;
      (size == 2 ? copy_matrix<std::uint16_t> : copy_matrix<float>)({data, row_step, column_step},
                                                                    rows, columns, to);
      data = to;
    }
    projection.experts[expert].*part = data;
  }
}

}  // namespace

JointLayer::JointLayer(const Weights& weights, JointNames names, const Config& config,
                       const LoadOptions& options)
    : names_(std::move(names)),
      gate_up_(find_stack(weights, names_.gate_up)),
      down_(find_stack(weights, names_.down)),
      gate_up_bias_(find_floats(weights, names_.gate_up_bias)),
      down_bias_(find_floats(weights, names_.down_bias)),
      is_transposed_(gate_up_.shape[1] == down_.shape[2]),
      is_interleaved_(config.family() == "gpt_oss") {
  // Biases mark gpt-oss's relatives, which may order their rows either way.
  if (config.family().empty() || (gate_up_bias_ != nullptr && !is_interleaved_)) {
    refuse("{} holds both gate and up, in an order that is not known for the model_type '{}'",
           names_.gate_up, config.family());
  }
  const std::int64_t experts = down_.shape[0];
  const std::int64_t hidden = down_.shape[is_transposed_ ? 2 : 1];
  const std::int64_t width = down_.shape[is_transposed_ ? 1 : 2];
  const auto check = [&](const std::string& name, const TensorView* tensor, const Shape& shape) {
    if (tensor == nullptr || tensor->shape == shape) return;
    refuse("{} has shape {}: expected {} to match {}", name, to_string(tensor->shape),
           to_string(shape), names_.down);
  };
  check(names_.gate_up, &gate_up_,
        is_transposed_ ? Shape{experts, hidden, 2 * width} : Shape{experts, 2 * width, hidden});
  check(names_.gate_up_bias, gate_up_bias_, {experts, 2 * width});
  check(names_.down_bias, down_bias_, {experts, hidden});

  const MatrixSpec inward{make_format("none", 0, 0, gate_up_.dtype), experts, width, hidden,
                          gate_up_bias_ != nullptr};
  const MatrixSpec outward{make_format("none", 0, 0, down_.dtype), experts, hidden, width,
                           down_bias_ != nullptr};
  spec_ = {inward, inward, outward, config.activation(options)};
}

StoredGlu JointLayer::read() const {
  for (const auto& [name, tensor] :
       {std::pair{&names_.gate_up, &gate_up_}, std::pair{&names_.down, &down_},
        std::pair{&names_.gate_up_bias, gate_up_bias_}, std::pair{&names_.down_bias, down_bias_}}) {
    if (tensor != nullptr) check_finite(*name, *tensor, tensor->dtype);
  }
  const int step = is_interleaved_ ? 2 : 1;
  return {take(spec_.gate, {gate_up_, gate_up_bias_, 0, step}),
          take(spec_.up, {gate_up_, gate_up_bias_, is_interleaved_ ? 1 : spec_.width(), step}),
          take(spec_.down, {down_, down_bias_, 0, 1}), spec_.activation};
}

StoredProjection JointLayer::take(const MatrixSpec& spec, const Rows& rows) const {
  StoredProjection projection{spec, std::vector<StoredMatrix>(spec.experts)};
  const std::int64_t row_step = is_transposed_ ? 1 : spec.columns;
  take_part(projection, &StoredMatrix::codes, rows.tensor, spec.columns, rows.first * row_step,
            rows.step * row_step, is_transposed_ ? rows.tensor.shape[2] : 1);
  if (rows.bias != nullptr) {
    projection.bias_type = rows.bias->dtype;
    take_part(projection, &StoredMatrix::bias, *rows.bias, 1, rows.first, rows.step, 1);
  }
  return projection;
}

}  // namespace switchglu
