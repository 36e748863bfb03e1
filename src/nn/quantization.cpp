#include "nn/quantization.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/arena.h"
#include "core/refuse.h"
#include "core/system.h"
#include "families/family.h"
#include "formats/quantizer.h"
#include "ops/quantized.h"
#include "ops/scale_range.h"

namespace switchglu::nn {

namespace {

/// In the order of `TensorRole`.
constexpr auto kRoleNames =
    std::to_array<std::string_view>({"experts", "mlp", "attention", "router", "embedding", "head",
                                     "tied_embedding", "residual_gate", "ngram_table"});

/// Returns the relative L2 error that a format leaves in normally distributed weights.
double typical_error(const CodecInfo& codec) {
  if (codec.has_offsets) return 1.28 / ((1 << codec.bits) - 1);
  if (codec.bits == 8) return 0.027;
  return codec.has_global_scale ? 0.087 : 0.112;
}

/// Returns the scale that makes a format's range end at the largest weight.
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

/// Returns the relative L2 error of rows sampled evenly from some of the experts. Reading every row
/// again would take longer than a GPU takes to quantize them.
double sampled_error(const StoredProjection& original, const StoredProjection& quantized) {
  const MatrixSpec& spec = original.spec;
  // Calls `visit` with at max_samples `max_samples` numbers below `count`, the first and the last
  // among them.
  const auto sample = [](std::int64_t count, std::int64_t max_samples, const auto& visit) {
    const std::int64_t samples = std::min(count, max_samples);
    for (std::int64_t i = 0; i < samples; ++i)
      visit(i * (count - 1) / std::max<std::int64_t>(samples - 1, 1));
  };
  constexpr std::int64_t kExperts = 8;
  constexpr std::int64_t kRows = 32;  // in all
  const DType stored_type = spec.format.info().code_type.value_or(DType::kFloat32);
  std::vector<float> restored(spec.columns);
  double difference = 0;
  double norm = 0;
  sample(spec.experts, kExperts, [&](std::int64_t expert) {
    const OwnedMatrix before = original.read(expert);
    const OwnedMatrix after = quantized.read(expert);
    sample(spec.rows, kRows / std::min(spec.experts, kExperts), [&](std::int64_t row) {
      backend_for(Device::cpu())
          .run(Dequantize{quantized.spec.format, after.from_row(quantized.spec, row),
                          spec.columns / Dequantize::kVector, restored.data()},
               {});
      for (std::int64_t i = 0; i < spec.columns; ++i) {
        const double weight = read_float(before.codes, stored_type, row * spec.columns + i);
        difference += (restored[i] - weight) * (restored[i] - weight);
        norm += weight * weight;
      }
    });
  });
  return difference == 0 ? 0 : std::sqrt(difference / norm);
}

}  // namespace

TensorRole parse_tensor_role(std::string_view name) {
  const auto* found = std::ranges::find(kRoleNames, name);
  if (found == kRoleNames.end()) {
    refuse("the role is '{}': expected one of {}", name, fmt::join(kRoleNames, ", "));
  }
  return static_cast<TensorRole>(found - kRoleNames.begin());
}

QuantizationPolicy::QuantizationPolicy(const Quantization& requested, std::string_view family)
    : requested_(requested), is_sensitive_(find_family(family).tensors.is_sensitive) {
  if (requested.global_scale) {
    refuse("each matrix of a model gets a global_scale of its own: give none");
  }
  format_of(requested, DType::kFloat32);
}

/// Every token passes through the matrices outside the experts, which are a small part of an MoE
/// model, so extra bits buy the most quality there.
int QuantizationPolicy::min_bits(TensorRole role) const {
  const CodecInfo& codec = format_of(requested_, DType::kFloat32).info();

  const bool is_fine = codec.has_offsets && codec.bits >= 4;
  switch (role) {
    case TensorRole::kExperts: return 0;
    case TensorRole::kAttention: return is_sensitive_ ? 8 : 4;
    case TensorRole::kNgramTable:
    case TensorRole::kEmbedding: return is_fine ? 4 : 8;
    case TensorRole::kHead: return is_fine && !is_sensitive_ ? 4 : 8;
    case TensorRole::kTiedEmbedding:
    case TensorRole::kResidualGate: return 8;
    default: return 4;
  }
}

std::optional<Format> QuantizationPolicy::format_for(TensorRole role, std::string_view name,
                                                     std::int64_t columns, DType dtype) const {
  // A router is tiny, and a small error in its logits sends a token to other experts.
  if (role == TensorRole::kRouter) return std::nullopt;

  Format format = format_of(requested_, dtype);
  const int bits = min_bits(role);
  // An 8-bit float has five times the error of 8-bit affine, in about as many bytes.
  if (format.info().bits < bits || (bits == 8 && !format.info().has_offsets)) {
    format = make_format("affine", bits, columns % 64 == 0 ? 64 : 32, dtype);
  }
  // The table may be a third of a model, and its rows are short: 160 weights in Qwen3.8-Flash-Next.
  if (role == TensorRole::kNgramTable && columns % format.group_size != 0)
    format = make_format("affine", format.info().bits, 32, dtype);
  if (columns % format.group_size == 0) return format;

  // The experts are most of a model, so to leave them would be to ignore the request.
  if (role == TensorRole::kExperts) {
    const int least = format.info().group_sizes.front();
    refuse("the experts of {} have rows of {} weights, which are not whole groups of {}: {}", name,
           columns, format.group_size,
           columns % least == 0
               ? fmt::format("give a group size that divides that, such as {}", least)
               : fmt::format("{} has no groups that fit", format.info().mode));
  }
  return std::nullopt;
}

void check_quantization_error(std::string_view name, const Format& format, bool has_global_scale,
                              double error) {
  const CodecInfo& codec = format.info();
  const double typical = typical_error(codec);
  // Outliers alone can more than double the error. The loss from a missing global scale is
  // avoidable, so less of it is tolerated.
  const bool lacks_global_scale = codec.has_global_scale && !has_global_scale;
  if (error <= typical * (lacks_global_scale ? 1.4 : 4)) return;
  refuse("{} would have an error of {:.1f}% as {}, which normally gives {:.1f}%: {}", name,
         100 * error, to_string(format), 100 * typical,
         lacks_global_scale
             ? "its weights need a global scale, which mlx-lm applies only to experts on a GPU. "
               "Choose another mode, or quantize to nvfp4 while loading"
             : "the scales cannot represent its weights");
}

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

  std::vector<OwnedMatrix> matrices;
  for (std::int64_t expert = 0; expert < spec.experts; ++expert) {
    OwnedMatrix matrix = projection.read(expert);
    std::vector<std::byte> cast;
    if (stored_type != dtype_) {
      cast = cast_weights(name, {matrix.codes, stored_type, {spec.rows, spec.columns}}, dtype_);
      matrix.codes = cast.data();
    }
    const float global_scale = global_scale_of(matrix, spec, dtype_);
    stream_->copy(input.get(), matrix.codes, input_bytes);
    backend.run(Quantize{.format = spec.format,
                         .global_scale = global_scale,
                         .max_weight = FLT_MAX,
                         .count = spec.rows * spec.groups(),
                         .weights = input.get(),
                         .dtype = dtype_,
                         .codes = codes,
                         .scales = scales,
                         .offsets = offsets},
                {.stream = stream_->handle()});
    OwnedMatrix& quantized = matrices.emplace_back();
    Arena on_host(quantized.allocate(&StoredMatrix::codes, bytes));
    const auto parts = lay_out(on_host);
    stream_->copy(parts.front(), output.get(), bytes);
    stream_->synchronize();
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

}  // namespace switchglu::nn
