#include "testing/reference.h"

#include <algorithm>
#include <cmath>
#include <functional>
#include <iterator>
#include <map>
#include <numeric>
#include <utility>

#include "core/system.h"
#include "formats/codec_list.h"
#include "ops/activation.h"

namespace switchglu::reference {
namespace {

using Values = std::vector<double>;

/// Returns [inputs, rows] of `term + weights . input`, for each input among `x`. `row_of(row)`
/// gives the weights and the term. Decoding them takes longest, so it is done once for all inputs.
template <class RowOf>
Values multiply(const MatrixSpec& spec, std::span<const double> x, const RowOf& row_of) {
  const std::int64_t inputs = std::ssize(x) / spec.columns;
  Values y(inputs * spec.rows);
  constexpr std::int64_t kWorthThreads = 1 << 18;
#pragma omp parallel for num_threads(thread_count()) if (spec.rows * std::ssize(x) > kWorthThreads)
  for (std::int64_t row = 0; row < spec.rows; ++row) {
    const std::pair<Values, double> decoded = row_of(row);
    const auto& [weights, term] = decoded;
    for (std::int64_t i = 0; i < inputs; ++i) {
      y[i * spec.rows + row] =
          std::transform_reduce(weights.begin(), weights.end(), &x[i * spec.columns], term);
    }
  }
  return y;
}

double activate(const Activation& activation, double gate, double up) {
  if (!activation.has_gate()) return up < 0 ? 0 : up * up;
  return GateForm<double>(activation)(gate, up, [](double z) { return 1 / (1 + std::exp(-z)); });
}

/// Gives the layer's result. `rows_of(bank, index, x)` returns an expert's rows for its tokens'
/// `x`, and `weigh(score, value)` what one of their values adds.
template <class RowsOf, class Weigh>
Values combine(const StoredGlu& layer, std::span<const double> x,
               std::span<const std::int64_t> experts, std::span<const double> scores,
               const RowsOf& rows_of, const Weigh& weigh) {
  const auto hidden_size = static_cast<std::size_t>(layer.hidden_size());
  const auto token_of = [&](std::size_t pair) {
    return pair / (experts.size() / (x.size() / hidden_size));
  };
  std::map<std::int64_t, std::vector<std::size_t>> pairs_of;
  for (std::size_t pair = 0; pair < experts.size(); ++pair) pairs_of[experts[pair]].push_back(pair);

  Values y(scores.empty() ? experts.size() * hidden_size : x.size());
  for (const auto& [expert, pairs] : pairs_of) {
    const auto [bank, index] = layer.find(expert);
    if (bank == nullptr) continue;
    Values inputs;
    for (const std::size_t pair : pairs)
      std::ranges::copy(x.subspan(token_of(pair) * hidden_size, hidden_size),
                        std::back_inserter(inputs));
    const Values rows = rows_of(*bank, index, inputs);
    for (auto value = rows.begin(); const std::size_t pair : pairs) {
      const std::size_t row = scores.empty() ? pair : token_of(pair);
      const double score = scores.empty() ? 1 : scores[pair];
      for (double& sum : std::span(y).subspan(row * hidden_size, hidden_size))
        sum += weigh(score, *value++);
    }
  }
  return y;
}

/// The least magnitude that the bound gives a weight or a sum.
constexpr double kMinMagnitude = 0x1p-96;

/// Returns the sum of the magnitudes of all the terms of W x + bias.
Values magnitude_of(const StoredProjection& projection, std::int64_t expert, Values x) {
  const Matrix matrix(projection, expert);
  for (double& value : x) value = std::abs(value) + kMinMagnitude;
  return multiply(projection.spec, x, [&](std::int64_t row) {
    Values weights = matrix.row_magnitudes(row);
    for (double& weight : weights) weight += kMinMagnitude;
    return std::pair{std::move(weights), std::abs(matrix.bias(row)) + kMinMagnitude};
  });
}

}  // namespace

Matrix::Matrix(const StoredProjection& projection, std::int64_t expert)
    : spec_(projection.spec),
      stored_(projection.read(expert)),
      order_(projection.order_of(expert)) {}

/// `weight(Code{}, value of the code, scale, offset)` for each column.
template <class Weight>
Values Matrix::map_row(std::int64_t index, const Weight& weight) const {
  const Format& format = spec_.format;
  const StoredMatrix matrix = stored_.from_row(spec_, index);
  Values weights(spec_.columns);
  visit_codec(format, [&]<class Codec>(Codec) {
    using Code = Codec::Element;
    const std::int64_t run = Codec::kIsScaled ? format.scale_columns() : spec_.columns;
    for (std::int64_t first = 0, group = 0; first < spec_.columns; first += run, ++group) {
      double scale = 1;
      double offset = -0.0;
      if constexpr (Codec::kHasSuperBlocks) {
        const ScaleAndOffset exact = Codec::load_group(format, matrix, group);
        scale = exact.scale;
        offset = exact.offset;
      } else if constexpr (Codec::kIsScaled) {
        scale = read_float(matrix.scales, format.scale_type, group);
        if constexpr (Codec::kHasZeroPoints) {
          offset = -scale * static_cast<int>(matrix.offsets[group]);
        } else if constexpr (Codec::kHasOffsets) {
          offset = read_float(matrix.offsets, format.offset_type, group);
        }
      }
      for (std::int64_t column = first; column < first + run; ++column) {
        const double value = Code::value(Codec::load_code(matrix, column / 8, column % 8));
        weights[order_.empty() ? column : order_[column]] = weight(Code{}, value, scale, offset);
      }
    }
  });
  return weights;
}

Values Matrix::row(std::int64_t index) const {
  return map_row(index, [&](auto /*code*/, double value, double scale, double offset) {
    return (value * scale + offset) * stored_.global_scale;
  });
}

Values Matrix::row_magnitudes(std::int64_t index) const {
  Values magnitudes =
      map_row(index, [&]<class Code>(Code, double value, double scale, double offset) {
        if constexpr (Code::kFamily == CodeFamily::kUnsigned) value = (1 << Code::kBits) - 1;
        if constexpr (HasLevels<Code>) value = -Code::kUnit * std::ranges::min(Code::kLevels);
        if constexpr (std::is_same_v<Code, E4M3Code>) value = 448;
        return (std::abs(value * scale) + std::abs(offset)) * std::abs(stored_.global_scale);
      });
  if (!spec_.format.info().is_scaled()) std::ranges::fill(magnitudes, std::ranges::max(magnitudes));
  return magnitudes;
}

double Matrix::bias(std::int64_t row) const {
  return spec_.has_bias ? read_float(stored_.bias, stored_.bias_type, row) : 0;
}

Values linear(const StoredProjection& projection, std::int64_t expert, std::span<const double> x) {
  const MatrixSpec& spec = projection.spec;
  if (expert < 0 || expert >= spec.experts) return Values(x.size() / spec.columns * spec.rows);
  const Matrix matrix(projection, expert);
  return multiply(spec, x,
                  [&](std::int64_t row) { return std::pair{matrix.row(row), matrix.bias(row)}; });
}

Values switch_glu(const StoredGlu& layer, std::span<const double> x,
                  std::span<const std::int64_t> experts, std::span<const double> scores) {
  const auto rows_of = [&](const StoredBank& bank, std::int64_t index, const Values& inputs) {
    Values intermediate = linear(bank.gate, index, inputs);
    const Values up = linear(bank.up, index, inputs);
    for (std::size_t i = 0; i < intermediate.size(); ++i) {
      intermediate[i] = activate(layer.activation, intermediate[i], up[i]);
    }
    return linear(bank.down, index, intermediate);
  };
  return combine(layer, x, experts, scores, rows_of, std::multiplies{});
}

Values worst_error(const StoredGlu& layer, std::span<const double> x,
                   std::span<const std::int64_t> experts, std::span<const double> scores,
                   DType dtype) {
  const auto longest =
      static_cast<double>(std::max(layer.hidden_size(), layer.intermediate_size()));
  const double epsilon = error_bound(dtype) + longest * 0x1p-28;
  const bool is_float16 = dtype == DType::kFloat16;
  const double least_normal = is_float16 ? 0x1p-14 : kMinMagnitude;
  const auto rows_of = [&](const StoredBank& bank, std::int64_t index, const Values& inputs) {
    const Values gate = linear(bank.gate, index, inputs);
    const Values up = linear(bank.up, index, inputs);
    const Values gate_terms = magnitude_of(bank.gate, index, inputs);
    const Values up_terms = magnitude_of(bank.up, index, inputs);
    // No activation's factor of gate has a slope above 1.13, nor one of up a slope above 1.
    // Squared ReLU is relu(gate) * relu(up) with up as its gate, so that holds for it too.
    Values intermediate(gate.size());
    for (std::size_t i = 0; i < intermediate.size(); ++i) {
      const double most_gate = std::abs(gate[i]) + epsilon * gate_terms[i];
      const double shift = layer.activation.kind == Activation::Kind::kClippedSwiGLU ? 1 : 0;
      intermediate[i] = 1.2 * (gate_terms[i] * (std::abs(up[i]) + shift) + most_gate * up_terms[i]);
    }
    const auto width = static_cast<std::size_t>(layer.intermediate_size());
    for (std::size_t first = 0; first < intermediate.size(); first += width) {
      const std::span row = std::span(intermediate).subspan(first, width);
      const double floor = least_normal + (is_float16 ? 0x1p-28 * std::ranges::max(row) : 0);
      for (double& value : row) value += floor;
    }
    return magnitude_of(bank.down, index, std::move(intermediate));
  };
  return combine(layer, x, experts, scores, rows_of, [&](double score, double magnitude) {
    return epsilon * (std::abs(score) * magnitude + least_normal);
  });
}

double relative_error(std::span<const double> actual, std::span<const double> expected) {
  if (actual.size() != expected.size()) return INFINITY;
  double difference = 0;
  double norm = 0;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    difference += (actual[i] - expected[i]) * (actual[i] - expected[i]);
    norm += expected[i] * expected[i];
  }
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

double error_bound(DType dtype) {
  if (dtype == DType::kBFloat16) return 8e-3;
  return dtype == DType::kFloat16 ? 3e-3 : 2e-5;
}

}  // namespace switchglu::reference
