#include "formats/scale_range.h"

#include <algorithm>
#include <cfloat>
#include <cmath>
#include <vector>

namespace switchglu {
namespace {

/// The error bound counts every magnitude as at least 2^-96, so it allows losing such a group
/// whole.
constexpr float kNegligible = 0x1p-120F;

/// Raises each of `magnitudes` to that of its value, times `factor`.
template <class Codec>
void raise_to(std::vector<float>& magnitudes, const std::byte* values, DType dtype, float factor) {
  visit_scale_type(typename Codec::ScaleTypes{}, dtype, [&]<class T>(T) {
    for (std::size_t i = 0; i < magnitudes.size(); ++i) {
      const float value = to_float(load_unaligned<T>(values + i * sizeof(T)));
      magnitudes[i] = std::max(magnitudes[i], std::abs(value) * factor);
    }
  });
}

}  // namespace

ScaleRange ScaleRange::of(const MatrixSpec& spec, const StoredMatrix& matrix) {
  const Format& format = spec.format;
  const std::int64_t count = spec.groups();
  std::vector<float> magnitudes(count);
  ScaleRange range;
  visit_codec(format, [&]<class Codec>(Codec) {
    if constexpr (kIsScaled<Codec>) {
      for (std::int64_t row = 0; row < spec.rows; ++row) {
        const StoredMatrix groups = matrix.from_row(spec, row);
        std::ranges::fill(magnitudes, 0);
        raise_to<Codec>(magnitudes, groups.scales, format.scale_type, 1);
        if constexpr (Codec::kHasOffsets) {
          raise_to<Codec>(magnitudes, groups.offsets, format.offset_type,
                          1.0F / (1 << Codec::Code::kBits));
        }
        float most = 0;
        float least = FLT_MAX;
#pragma omp simd reduction(max : most) reduction(min : least)
        for (std::int64_t group = 0; group < count; ++group) {
          const float magnitude = magnitudes[group];
          most = std::max(most, magnitude);
          least = std::min(least, magnitude < kNegligible ? FLT_MAX : magnitude);
        }
        range.include({most, most / least});
      }
    }
  });
  return range;
}

void ScaleRange::include(const ScaleRange& other) {
  largest = std::max(largest, other.largest);
  spread = std::max(spread, other.spread);
}

bool ScaleRange::exceeds(DType dtype, const Format& format) const {
  // Near float32's end a dequantized weight, or its row's power of two, would overflow.
  if (largest >= 0x1p100F) return true;
  // A row is divided by at most 2^5 times its largest magnitude, and bfloat16 reaches 2^-133.
  if (dtype == DType::kBFloat16) return largest > 0x1p12F && spread > 0x1p90F;
  // E4M3 scales give weights that float16 holds exactly. So do float16 scales but for a rounding,
  // while no row has to be divided. A row that is divided keeps 10 binades for its smaller groups.
  if (format.scale_type == DType::kE4M3) return false;
  if (format.scale_type == DType::kFloat16) return largest >= 0x1p-5F && spread > 0x1p10F;
  // Other scales are applied in float32, which puts a row's largest at the top of float16's range.
  return spread > 0x1p18F;
}

}  // namespace switchglu
