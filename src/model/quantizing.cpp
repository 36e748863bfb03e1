#include "model/quantizing.h"

#include <algorithm>
#include <array>
#include <cfloat>
#include <cmath>
#include <utility>

#include "core/arena.h"
#include "core/refuse.h"
#include "core/system.h"
#include "formats/quantizer.h"
#include "formats/rearrange.h"
#include "layer/backends.h"
#include "layer/quantized.h"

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

}  // namespace

Quantizer::Quantizer(Quantization how, Device device)
    : how_(std::move(how)), device_(device), stream_(backend_for(device).make_stream()) {
  if (how_.global_scale) refuse("each matrix of a model gets a global_scale of its own: give none");
  format_of(how_, DType::kFloat32);
}

std::size_t Quantizer::bytes_of(const TensorView& matrices) const {
  if (!is_float(matrices.dtype)) return matrices.bytes();
  const Format format = format_of(how_, matrices.dtype);
  // A stack of experts may be transposed, and is refused later if it cannot be quantized.
  if (matrices.shape.rank() == 2 && matrices.shape[-1] % format.group_size != 0)
    return matrices.bytes();
  return MatrixSpec{format, 1, 1, matrices.shape.elements()}.expert_bytes();
}

StoredProjection Quantizer::operator()(const StoredProjection& projection) const {
  const DType dtype = projection.spec.format.info().code_type.value_or(DType::kFloat32);
  StoredProjection result = projection;
  MatrixSpec& spec = result.spec;
  spec.format = format_of(how_, dtype);
  if (spec.columns % spec.format.group_size != 0) return projection;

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
  const std::shared_ptr<void> input = backend.allocate(projection.spec.expert_bytes());
  const std::shared_ptr<void> output = backend.allocate(bytes);
  Arena on_device(output.get());
  const auto [codes, scales, offsets] = lay_out(on_device);

  for (StoredMatrix& matrix : result.experts) {
    const float global_scale = global_scale_of(matrix, spec, dtype);
    stream_->copy(input.get(), matrix.codes, projection.spec.expert_bytes());
    backend.run(GroupsToQuantize{.format = spec.format,
                                 .global_scale = global_scale,
                                 .reach = FLT_MAX,
                                 .count = spec.rows * spec.groups(),
                                 .weights = input.get(),
                                 .dtype = dtype,
                                 .codes = codes,
                                 .scales = scales,
                                 .offsets = offsets,
                                 .stream = stream_->handle()});
    Arena on_host(result.add_storage(bytes));
    const auto parts = lay_out(on_host);
    stream_->copy(parts.front(), output.get(), bytes);
    stream_->wait();
    matrix = {parts[0], parts[1], parts[2], matrix.bias, global_scale};
  }
  return result;
}

}  // namespace switchglu::model
