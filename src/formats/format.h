#pragma once

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "formats/codec_list.h"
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

  [[nodiscard]] bool is_scaled() const { return !scale_types.empty(); }
};

/// Every codec, in the order of `Codecs`.
std::span<const CodecInfo> codecs();

/// A codec with the choices that it leaves to run time.
struct Format {
  std::size_t codec = 0;                ///< in `Codecs`
  int group_size = 0;                   ///< 0 if unscaled
  DType scale_type = DType::kFloat32;   ///< float32 if unscaled
  DType offset_type = DType::kFloat32;  ///< float32 if there are no offsets

  [[nodiscard]] const CodecInfo& info() const { return codecs()[codec]; }
  /// Bytes of one group's scale, and of its offset: 0 where the codec has none.
  [[nodiscard]] std::size_t scale_bytes() const;
  [[nodiscard]] std::size_t offset_bytes() const;

  friend bool operator==(const Format&, const Format&) = default;
};

/// Such as "affine 4-bit, group 64, bfloat16 scales", "mxfp4" or "bfloat16".
std::string to_string(const Format& format);

/// Calls `visitor(Codec{})`.
template <class Visitor>
decltype(auto) visit_codec(const Format& format, const Visitor& visitor) {
  return visit_type(Codecs{}, format.codec, visitor);
}

}  // namespace switchglu
