
#include "ops/scale_range.h"

#include "core/refuse.h"
#include "formats/codec_list.h"
#include "ops/backend.h"
#include "ops/convert.h"

namespace switchglu {

namespace {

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
  Screening screening;
  screening.check_finite(tensor, dtype);
  if (screening.findings().is_suspect == 0) return;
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
  Screening screening;
  screening.check_no_overflow(spec, matrix);
  if (screening.findings().is_suspect == 0) return;
  const Format& format = spec.format;
  const OwnedMatrix host = to_host(spec, matrix);
  const double largest_code = std::max(128, 1 << format.info().bits);
  for (std::int64_t i = 0; i < spec.rows * spec.groups(); ++i) {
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

bool ScaleRange::exceeds(DType dtype, const Format& format) const {
  // Near float32's end a dequantized weight, or its row's power of two, would overflow.
  if (largest >= 0x1p100F) return true;
  // A row is divided by at most 2^6 times its largest magnitude, and bfloat16 reaches 2^-133.
  if (dtype == DType::kBFloat16) return largest > 0x1p12F && spread > 0x1p90F;
  if (dtype == DType::kE4M3) return spread > (format.has_exact_fp8() ? 0x1p29F : 0x1p10F);
  // E4M3 scales give weights that float16 holds exactly. So do float16 scales but for a rounding,
  // unless a row has to be divided. A row that is divided keeps 10 binades for its smaller groups.
  if (format.scale_type == DType::kE4M3) return false;
  if (format.scale_type == DType::kFloat16 && !format.info().has_super_blocks())
    return divided_spread > 0x1p10F;
  // Symmetric weights are dequantized in float16 too, whatever the type of their scales.
  if (format.is_symmetric) return spread > 0x1p10F;
  // Other scales are applied in float32, which puts a row's largest at the top of float16's range.
  return spread > 0x1p18F;
}

void Screening::check_finite(const TensorView& tensor, DType dtype) {
  find_bits(tensor, dtype, non_finite_bits(dtype));
}

void Screening::check_no_overflow(const MatrixSpec& spec, const OwnedMatrix& matrix) {
  const auto find_2_to_113 = [&](const std::byte* values, DType dtype) {
    if (dtype != DType::kFloat32 && dtype != DType::kBFloat16) return;
    find_bits({values, dtype, {spec.rows * spec.groups()}, matrix.device}, dtype,
              dtype == DType::kFloat32 ? 0x78000000 : 0x7800);
  };
  if (!spec.format.info().has_offsets) return;
  find_2_to_113(matrix.scales, spec.format.scale_type);
  find_2_to_113(matrix.offsets, spec.format.offset_type);
}

void Screening::measure(const MatrixSpec& spec, const OwnedMatrix& matrix) {
  const CodecInfo& codec = spec.format.info();
  if (!codec.is_scaled()) return;
  const bool has_floats = codec.has_offsets && !codec.has_zero_points;
  // Codes less their stored zero points leave more room for a scale than bare codes do.
  const bool subtracts = codec.has_zero_points && !spec.format.is_symmetric;
  convert(matrix.device,
          MeasureScales{.extent = {spec.rows, 1},
                        .groups = spec.columns / spec.format.scale_columns(),
                        .format = spec.format,
                        .super_block = codec.super_block,
                        .matrix = matrix.view(),
                        .offset_factor = has_floats ? std::ldexp(1.0F, -codec.bits) : 0,
                        .divided = subtracts ? 0x1p6F : 0x1p-5F,
                        .range = &findings_on(matrix.device)->range});
}

Screening::Findings Screening::findings() const {
  Findings all;
  for (const auto& [device, memory] : findings_) {
    const auto [is_suspect, range] = download<Findings>(device, memory.get(), 1).front();
    all = {std::max(all.is_suspect, is_suspect),
           {std::max(all.range.largest, range.largest), std::max(all.range.spread, range.spread),
            std::max(all.range.divided_spread, range.divided_spread)}};
  }
  return all;
}

Screening::Findings* Screening::findings_on(Device device) {
  const std::scoped_lock lock(mutex_);
  for (const auto& [known, memory] : findings_) {
    if (known == device) return memory.get();
  }
  const Findings none;
  const auto memory = std::static_pointer_cast<Findings>(allocate_temporary(device, sizeof none));
  backend_for(device).upload(memory.get(), &none, sizeof none);
  findings_.emplace_back(device, memory);
  return memory.get();
}

void Screening::find_bits(const TensorView& tensor, DType dtype, std::uint32_t mask) {
  const auto size = static_cast<int>(size_of(dtype));
  // The CPU needs long runs to vectorize, and a GPU many threads.
  const int run = tensor.device == Device::cpu() ? 1024 : 16;
  convert(tensor.device, FindBits{static_cast<const std::byte*>(tensor.data),
                                  static_cast<std::int64_t>(tensor.bytes()) / size, size, mask,
                                  &findings_on(tensor.device)->is_suspect, run});
}

}  // namespace switchglu
