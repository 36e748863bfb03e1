
#include "ops/scale_range.h"

#include "core/refuse.h"
#include "formats/codec_list.h"
#include "ops/backend.h"
#include "ops/convert.h"

namespace switchglu {

namespace {

/// Returns whether any element of the tensor, read as `dtype`, has all of `mask`'s bits.
bool has_bits(const TensorView& tensor, DType dtype, std::uint32_t mask) {
  const auto size = static_cast<int>(size_of(dtype));
  const std::shared_ptr<int> found = upload<int>(tensor.device, std::array{0});
  convert(tensor.device,
          FindBits{static_cast<const std::byte*>(tensor.data),
                   static_cast<std::int64_t>(tensor.bytes()) / size, size, mask, found.get()});
  return download<int>(tensor.device, found.get(), 1)[0] != 0;
}

/// Returns the bits that are all set in a NaN or an infinity, and in nothing else.
std::uint32_t non_finite_bits(DType dtype) {
  switch (dtype) {
    case DType::kBFloat16: return kInfinityBits >> 16;
    case DType::kFloat16: return 0x7C00;
    case DType::kE4M3: return 0x7F;
    case DType::kE8M0: return 0xFF;
    default: return kInfinityBits;
  }
}

}  // namespace

void check_finite(std::string_view name, const TensorView& tensor, DType dtype, std::size_t first) {
  if (!has_bits(tensor, dtype, non_finite_bits(dtype))) return;
  const auto bytes =
      download<std::byte>(tensor.device, tensor.data, static_cast<std::int64_t>(tensor.bytes()));
  for (std::size_t i = 0; i < bytes.size() / size_of(dtype); ++i) {
    const float value = read_float(bytes.data(), dtype, static_cast<std::int64_t>(i));
    if (std::isfinite(value)) continue;
    refuse("{} holds {} at {} element {}: expected finite values", name, value, to_string(dtype),
           first + i);
  }
}

void check_no_overflow(std::string_view name, const MatrixSpec& spec, const OwnedMatrix& matrix) {
  const Format& format = spec.format;
  const std::int64_t groups = spec.rows * spec.groups();
  const auto reaches_2_to_113 = [&](const std::byte* values, DType dtype) {
    return is_float(dtype) && dtype != DType::kFloat16 &&
           has_bits({values, dtype, {groups}, matrix.device}, dtype,
                    dtype == DType::kFloat32 ? 0x78000000 : 0x7800);
  };
  if (!format.info().has_offsets || !(reaches_2_to_113(matrix.scales, format.scale_type) ||
                                      reaches_2_to_113(matrix.offsets, format.offset_type))) {
    return;
  }
  const OwnedMatrix host = to_host(spec, matrix);
  const double largest_code = std::max(128, 1 << format.info().bits);
  for (std::int64_t i = 0; i < groups; ++i) {
    const auto [scale, offset] =
        visit_codec(format, [&]<class Codec>(Codec) { return Codec::load_group(format, host, i); });
    if (largest_code * std::abs(scale) + std::abs(offset) <= FLT_MAX) continue;
    refuse("{} holds the scale {} with the offset {}, whose weights are at the end of float32",
           name, scale, offset);
  }
}

OwnedMatrix to_host(const MatrixSpec& spec, const OwnedMatrix& matrix) {
  if (matrix.device == Device::cpu()) return matrix;
  OwnedMatrix host{{.global_scale = matrix.global_scale, .bias_type = matrix.bias_type}};
  const auto copy = [&](MatrixMember member, std::int64_t bytes) {
    if (bytes > 0)
      backend_for(matrix.device).download(host.allocate(member, bytes), matrix.*member, bytes);
  };
  for (const auto& [member, row_bytes] : parts_of(spec)) copy(member, spec.rows * row_bytes);
  if (spec.has_bias)
    copy(&StoredMatrix::bias, spec.rows * static_cast<int>(size_of(matrix.bias_type)));
  return host;
}

ScaleRange ScaleRange::of(const MatrixSpec& spec, const OwnedMatrix& matrix) {
  using Row = MeasureScales::Row;
  const CodecInfo& codec = spec.format.info();
  ScaleRange range;
  if (!codec.is_scaled()) return range;
  const std::shared_ptr<void> rows = allocate(matrix.device, spec.rows * sizeof(Row));
  const StoredMatrix& view = matrix;
  convert(
      matrix.device,
      MeasureScales{{spec.rows, 1},
                    spec.groups(),
                    spec.format,
                    view,
                    codec.has_offsets && !codec.has_zero_points ? std::ldexp(1.0F, -codec.bits) : 0,
                    static_cast<Row*>(rows.get())});
  // Codes less their stored zero points leave more room for a scale than bare codes do.
  const float divided = codec.has_zero_points && !spec.format.is_symmetric ? 0x1p6F : 0x1p-5F;
  for (const auto [largest, least] : download<Row>(matrix.device, rows.get(), spec.rows)) {
    range.include({largest, largest / least, largest >= divided ? largest / least : 1});
  }
  return range;
}

void ScaleRange::include(const ScaleRange& other) {
  largest = std::max(largest, other.largest);
  spread = std::max(spread, other.spread);
  divided_spread = std::max(divided_spread, other.divided_spread);
}

bool ScaleRange::exceeds(DType dtype, const Format& format) const {
  // Near float32's end a dequantized weight, or its row's power of two, would overflow.
  if (largest >= 0x1p100F) return true;
  // A row is divided by at most 2^6 times its largest magnitude, and bfloat16 reaches 2^-133.
  if (dtype == DType::kBFloat16) return largest > 0x1p12F && spread > 0x1p90F;
  if (dtype == DType::kE4M3) {
    const CodecInfo& codec = format.info();
    return spread > (has_exact_fp8(codec.bits, format.group_size, codec.has_zero_points) ? 0x1p29F
                                                                                         : 0x1p10F);
  }
  // E4M3 scales give weights that float16 holds exactly. So do float16 scales but for a rounding,
  // unless a row has to be divided. A row that is divided keeps 10 binades for its smaller groups.
  if (format.scale_type == DType::kE4M3) return false;
  if (format.scale_type == DType::kFloat16) return divided_spread > 0x1p10F;
  // Symmetric weights are dequantized in float16 too, whatever the type of their scales.
  if (format.is_symmetric) return spread > 0x1p10F;
  // Other scales are applied in float32, which puts a row's largest at the top of float16's range.
  return spread > 0x1p18F;
}

}  // namespace switchglu
