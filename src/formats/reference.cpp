#include "formats/reference.h"

#include <cmath>
#include <numeric>

#include "core/system.h"
#include "formats/activate.h"

namespace switchglu::reference {
namespace {

bool is_expert(const StoredProjection& projection, std::int64_t expert) {
  return expert >= 0 && expert < projection.spec.experts;
}

std::vector<double> expert_row(const StoredGlu& layer, std::int64_t expert,
                               std::span<const double> x) {
  std::vector<double> hidden = linear(layer.gate, expert, x);
  const std::vector<double> up = linear(layer.up, expert, x);
  const GateForm<double> form(layer.activation);
  for (std::size_t i = 0; i < hidden.size(); ++i) {
    hidden[i] = form(hidden[i], up[i], [](double z) { return 1 / (1 + std::exp(-z)); });
  }
  return linear(layer.down, expert, hidden);
}

}  // namespace

std::vector<double> dequantize_row(const StoredProjection& projection, std::int64_t expert,
                                   std::int64_t row) {
  const MatrixSpec& spec = projection.spec;
  const Format& format = spec.format;
  const StoredMatrix& matrix = projection.experts[expert];
  const std::byte* codes = matrix.codes + row * spec.row_bytes();
  std::vector<double> weights(spec.columns);
  visit_codec(format, [&]<class Codec>(Codec) {
    const std::int64_t run = kIsScaled<Codec> ? format.group_size : spec.columns;
    std::int64_t group = row * spec.groups();
    for (std::int64_t first = 0; first < spec.columns; first += run, ++group) {
      const double scale =
          kIsScaled<Codec> ? read_float(matrix.scales, format.scale_type, group) : 1;
      const double offset =
          Codec::kHasOffsets ? read_float(matrix.offsets, format.offset_type, group) : -0.0;
      for (std::int64_t column = first; column < first + run; ++column) {
        const double value = Codec::Code::value(read_code(codes, Codec::Code::kBits, column));
        weights[column] = (value * scale + offset) * matrix.global_scale;
      }
    }
  });
  return weights;
}

std::vector<double> linear(const StoredProjection& projection, std::int64_t expert,
                           std::span<const double> x) {
  const MatrixSpec& spec = projection.spec;
  std::vector<double> y(spec.rows);
  if (!is_expert(projection, expert)) return y;
  const std::byte* bias = projection.experts[expert].bias;
  constexpr std::int64_t kWorthThreads = 1 << 18;
#pragma omp parallel for num_threads(thread_count()) if (spec.rows * spec.columns > kWorthThreads)
  for (std::int64_t row = 0; row < spec.rows; ++row) {
    const std::vector<double> weights = dequantize_row(projection, expert, row);
    const double start = spec.has_bias ? read_float(bias, projection.bias_type, row) : 0;
    y[row] = std::inner_product(weights.begin(), weights.end(), x.begin(), start);
  }
  return y;
}

std::vector<double> switch_glu(const StoredGlu& layer, std::span<const double> x,
                               std::span<const std::int64_t> experts,
                               std::span<const double> scores) {
  std::vector<double> y(scores.empty() ? 0 : x.size());
  for (std::size_t slot = 0; slot < experts.size(); ++slot) {
    const std::vector<double> row = expert_row(layer, experts[slot], x);
    if (scores.empty()) {
      y.insert(y.end(), row.begin(), row.end());
    } else if (is_expert(layer.down, experts[slot])) {
      for (std::size_t i = 0; i < y.size(); ++i) y[i] += scores[slot] * row[i];
    }
  }
  return y;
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
