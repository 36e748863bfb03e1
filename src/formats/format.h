#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/super_block.h"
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
  bool has_offsets;  ///< that are stored beside the scales
  bool has_zero_points;
  bool has_global_scale;
  float global_scale_divisor;
  bool has_unpacked_ops;
  bool has_gpu_fp8;
  bool names_scales;
  SuperBlock super_block;

  [[nodiscard]] bool has_super_blocks() const { return super_block.sub_block != 0; }
  /// Returns the last part of the name of the scales' tensor.
  [[nodiscard]] std::string scales_suffix() const {
    return names_scales ? std::string(mode) + "_scales" : "scales";
  }
  [[nodiscard]] bool is_scaled() const { return !scale_types.empty(); }
};

/// Returns every codec, in the order of `Codecs`.
std::span<const CodecInfo> codecs();

/// MLX keeps 8-bit floats as plain bytes.
constexpr DType storage_of(DType dtype) { return size_of(dtype) == 1 ? DType::kUInt8 : dtype; }

inline constexpr int kSymmetricZeroPoint = 8;

/// Returns whether FP8 MMAs take a format's codes as they are. Otherwise its weights are rounded to
/// E4M3.
constexpr bool has_exact_fp8(int bits, int group_size, bool has_zero_points) {
  return group_size == 128 && (bits == 8 || has_zero_points);
}

/// A codec with the choices that it leaves to run time.
struct Format {
  std::size_t codec = 0;                ///< in `Codecs`
  int group_size = 0;                   ///< 0 if unscaled
  DType scale_type = DType::kFloat32;   ///< float32 if unscaled
  DType offset_type = DType::kFloat32;  ///< float32 without offsets; unsigned for integers
  /// Whether every zero point is `kSymmetricZeroPoint`, so that the packed layouts hold none.
  bool is_symmetric = false;

  [[nodiscard]] const CodecInfo& info() const { return codecs()[codec]; }
  /// Returns how many weights share a scale and an offset: those of a sub-block, or else a group.
  [[nodiscard]] int scale_columns() const {
    return info().has_super_blocks() ? info().super_block.sub_block : group_size;
  }
  /// These return the bytes of one group's scale or header, and of its offset, or 0 for none.
  [[nodiscard]] std::size_t scale_bytes() const;
  [[nodiscard]] std::size_t offset_bytes() const;
  /// Returns the type of the scales' tensor.
  [[nodiscard]] DType scale_storage() const {
    return info().has_super_blocks() ? DType::kUInt32 : storage_of(scale_type);
  }
  /// Returns the bits that a group's offset takes once it is packed.
  [[nodiscard]] int packed_offset_bits() const;
  [[nodiscard]] bool has_exact_fp8() const {
    return switchglu::has_exact_fp8(info().bits, group_size, info().has_zero_points);
  }

  friend bool operator==(const Format&, const Format&) = default;
};

/// Returns a description such as "affine 4-bit, group 64, bfloat16 scales", "mxfp4" or "bfloat16".
std::string to_string(const Format& format);

/// Returns the format that `mode` names. A zero `bits` or `group_size` means the usual one (4 and
/// 64 where there is a choice). Scales or unquantized weights are of `dtype` if the mode allows it.
Format make_format(std::string_view mode, int bits, int group_size, DType dtype);

/// Returns `affine` with integer zero points in the place of its offsets, if a codec has those for
/// its bits and its scales' type.
std::optional<Format> with_zero_points(const Format& affine, bool is_symmetric);

}  // namespace switchglu
