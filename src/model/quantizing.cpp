#include "model/quantizing.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <iterator>
#include <utility>
#include <vector>

#include "checkpoint/finite.h"
#include "core/arena.h"
#include "core/refuse.h"
#include "core/system.h"
#include "formats/quantizer.h"
#include "formats/rearrange.h"
#include "formats/reference.h"
#include "layer/backends.h"

namespace switchglu::model {
namespace {

/// What makes a format's range end at the largest weight.
float global_scale_of(const StoredMatrix& matrix, const MatrixSpec& spec, DType dtype) {
  const CodecInfo& codec = spec.format.info();
  if (!codec.has_global_scale) return 1;
  float largest = 0;
#pragma omp parallel for num_threads(thread_count()) reduction(max : largest)
  for (std::int64_t i = 0; i < spec.rows * spec.columns; ++i) {
    largest = std::max(largest, std::abs(read_float(matrix.codes, dtype, i)));
  }
  return std::max(largest / codec.global_scale_divisor, FLT_MIN);
}

/// Rounds weights to `dtype`, and refuses those that overflow it.
std::vector<std::byte> cast_weights(std::string_view name, const TensorView& weights, DType dtype) {
  const std::int64_t count = weights.shape.elements();
  std::vector<std::byte> result(count * size_of(dtype));
  for (std::int64_t i = 0; i < count; ++i) {
    write_float(result.data(), dtype, i, read_float(weights.data, weights.dtype, i));
  }
  check_finite(fmt::format("{}, in the model's type of {},", name, to_string(dtype)),
               {result.data(), dtype, {count}}, dtype);
  return result;
}

/// The relative L2 error of rows sampled evenly from some of the experts. Reading every row again
/// would take longer than a GPU takes to quantize them.
double sampled_error(const StoredProjection& original, const StoredProjection& quantized) {
  const MatrixSpec& spec = original.spec;
  // Calls `visit` with at most `most` numbers below `count`, the first and the last among them.
  const auto sample = [](std::int64_t count, std::int64_t most, const auto& visit) {
    const std::int64_t samples = std::min(count, most);
    for (std::int64_t i = 0; i < samples; ++i)
      visit(i * (count - 1) / std::max<std::int64_t>(samples - 1, 1));
  };
  constexpr std::int64_t kExperts = 8;
  constexpr std::int64_t kRows = 32;  // in all
  std::vector<double> expected;
  std::vector<double> actual;
  sample(spec.experts, kExperts, [&](std::int64_t expert) {
    const reference::Matrix before(original, expert);
    const reference::Matrix after(quantized, expert);
    sample(spec.rows, kRows / std::min(spec.experts, kExperts), [&](std::int64_t row) {
      std::ranges::copy(before.row(row), std::back_inserter(expected));
      std::ranges::copy(after.row(row), std::back_inserter(actual));
    });
  });
  return reference::relative_error(actual, expected);
}

}  // namespace

Quantizer::Quantizer(QuantizationPolicy policy, DType dtype, Device device)
    : policy_(std::move(policy)),
      dtype_(dtype),
      device_(device),
      stream_(backend_for(device).make_stream()) {}

std::size_t Quantizer::bytes_of(TensorRole role, const TensorView& matrices) const {
  if (!is_float(matrices.dtype)) return matrices.bytes();
  // A stack of experts may be transposed, and is refused later if it cannot be quantized.
  constexpr std::int64_t kWholeGroups = 128;
  const std::int64_t columns = role == TensorRole::kExperts ? kWholeGroups : matrices.shape[-1];
  const std::optional<Format> format = policy_.format_for(role, "", columns, dtype_);
  if (!format) return matrices.bytes();
  return MatrixSpec{*format, 1, 1, matrices.shape.elements()}.expert_bytes();
}

StoredProjection Quantizer::operator()(TensorRole role, std::string_view name,
                                       const StoredProjection& projection) const {
  const auto format = policy_.format_for(role, name, projection.spec.columns, dtype_);
  if (!format) return projection;
  MatrixSpec spec = projection.spec;
  spec.format = *format;
  const DType stored_type = projection.spec.format.info().code_type.value_or(DType::kFloat32);
  const std::size_t input_bytes = spec.rows * spec.columns * size_of(dtype_);

  const Backend& backend = backend_for(device_);
  const auto lay_out = [&](Arena& arena) {
    std::array<std::byte*, 3> parts{};
    std::ranges::transform(parts_of(spec), parts.begin(), [&](const StoredPart& part) {
      return arena.take<std::byte>(spec.rows * part.row_bytes);
    });
    return parts;
  };
  Arena sizes;
  lay_out(sizes);
  const auto bytes = static_cast<std::int64_t>(sizes.used());
  const std::shared_ptr<void> input = backend.allocate(input_bytes);
  const std::shared_ptr<void> output = backend.allocate(bytes);
  Arena on_device(output.get());
  const auto [codes, scales, offsets] = lay_out(on_device);

  std::vector<HostMatrix> matrices;
  for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
    HostMatrix matrix = projection.read(expert);
    std::vector<std::byte> cast;
    if (stored_type != dtype_) {
      cast = cast_weights(name, {matrix.codes, stored_type, {spec.rows, spec.columns}}, dtype_);
      matrix.codes = cast.data();
    }
    const float global_scale = global_scale_of(matrix, spec, dtype_);
    stream_->copy(input.get(), matrix.codes, input_bytes);
    backend.run(GroupsToQuantize{.format = spec.format,
                                 .global_scale = global_scale,
                                 .reach = FLT_MAX,
                                 .count = spec.rows * spec.groups(),
                                 .weights = input.get(),
                                 .dtype = dtype_,
                                 .codes = codes,
                                 .scales = scales,
                                 .offsets = offsets,
                                 .stream = stream_->handle()});
    HostMatrix& quantized = matrices.emplace_back();
    Arena on_host(quantized.allocate(&StoredMatrix::codes, bytes));
    const auto parts = lay_out(on_host);
    stream_->copy(parts.front(), output.get(), bytes);
    stream_->wait();
    quantized.scales = parts[1];
    quantized.offsets = parts[2];
    quantized.global_scale = global_scale;
    if (spec.has_bias) {
      const auto bias_bytes = spec.rows * static_cast<std::int64_t>(size_of(matrix.bias_type));
      std::copy_n(matrix.bias, bias_bytes, quantized.allocate(&StoredMatrix::bias, bias_bytes));
      quantized.bias_type = matrix.bias_type;
    }
  }
  StoredProjection result = StoredProjection::of(spec, std::move(matrices));
  check_quantization_error(name, spec.format, true, sampled_error(projection, result));
  return result;
}

}  // namespace switchglu::model
