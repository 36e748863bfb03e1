#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "switchglu/tensor.h"

namespace switchglu {

/// A codec's description as run-time values.
struct CodecInfo {
  std::size_t index;  ///< in `Codecs`
  std::string_view mode;
  int bits;
  std::optional<DType> code_type;  ///< where a code is itself a floating-point `DType`
  std::vector<DType> scale_types;
  std::vector<int> group_sizes;
  bool has_offsets;
  bool has_global_scale;
  float global_scale_divisor;
  bool has_unpacked_ops;
  bool has_gpu_float32;

  [[nodiscard]] bool is_scaled() const { return !scale_types.empty(); }
};

/// Returns every codec, in the order of `Codecs`.
std::span<const CodecInfo> codecs();

/// A codec with the choices that it leaves to run time.
struct Format {
  std::size_t codec = 0;                ///< in `Codecs`
  int group_size = 0;                   ///< 0 if unscaled
  DType scale_type = DType::kFloat32;   ///< float32 if unscaled
  DType offset_type = DType::kFloat32;  ///< float32 if there are no offsets

  [[nodiscard]] const CodecInfo& info() const { return codecs()[codec]; }
  /// These return the bytes of one group's scale and of its offset, or 0 where the codec has none.
  [[nodiscard]] std::size_t scale_bytes() const;
  [[nodiscard]] std::size_t offset_bytes() const;

  friend bool operator==(const Format&, const Format&) = default;
};

/// Returns a description such as "affine 4-bit, group 64, bfloat16 scales", "mxfp4" or "bfloat16".
std::string to_string(const Format& format);

/// Returns the format that `mode` names. A zero `bits` or `group_size` means the usual one (4 and
/// 64 where there is a choice). Scales or unquantized weights are of `dtype` if the mode allows it.
Format make_format(std::string_view mode, int bits, int group_size, DType dtype);

}  // namespace switchglu
