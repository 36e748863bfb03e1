#pragma once

// A codec describes a format to the loader and to the kernels. It joins an element code from
// codes.h to a scale scheme:
//
//     weight = global scale * (scale[group] * Code::value(code) + offset[group])
//
// A back end has one converter for each family of codes and one loader for the scales, so no kernel
// names a format. A codebook is a new family of codes. `load_group` reads a scheme from the
// unpacked layout, and each back end's loader reads it from the packed one.

#include <array>
#include <string_view>

#include "formats/codes.h"
#include "formats/matrix.h"

namespace switchglu {

/// The scheme of plain floating-point weights. The other schemes override some of its members.
struct NoScales {
  /// The types that the scales and, independently, the offsets may have.
  using ScaleTypes = TypeList<>;
  /// How many consecutive weights of a row may share a scale, in ascending order.
  static constexpr std::array<int, 0> kGroupSizes{};
  static constexpr bool kHasOffsets = false;
  /// Whether the offsets are stored as integer zero points.
  static constexpr bool kHasZeroPoints = false;
  /// Whether each matrix has a float32 scale of its own.
  static constexpr bool kHasGlobalScale = false;
  static constexpr SuperBlock kSuperBlock{};

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& /*format*/,
                                                    const StoredMatrix& /*matrix*/,
                                                    std::int64_t /*group*/) {
    return {};
  }
};

/// One scale for each group.
template <class Types, int... GroupSizes>
struct GroupScales : NoScales {
  using ScaleTypes = Types;
  static constexpr std::array kGroupSizes{GroupSizes...};

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& format,
                                                    const StoredMatrix& matrix,
                                                    std::int64_t group) {
    return {read_float(matrix.scales, format.scale_type, group)};
  }
};

/// One scale and one floating-point offset for each group.
template <class Types, int... GroupSizes>
struct GroupScalesAndOffsets : GroupScales<Types, GroupSizes...> {
  static constexpr bool kHasOffsets = true;

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& format,
                                                    const StoredMatrix& matrix,
                                                    std::int64_t group) {
    return {read_float(matrix.scales, format.scale_type, group),
            read_float(matrix.offsets, format.offset_type, group)};
  }
};

/// One scale and one zero point for each group: weight = scale * (code - zero point). A zero point
/// is a code. It takes a byte in the unpacked layout, and a nibble or nothing once it is packed.
template <class Types, int... GroupSizes>
struct GroupScalesAndZeroPoints : GroupScales<Types, GroupSizes...> {
  static constexpr bool kHasOffsets = true;
  static constexpr bool kHasZeroPoints = true;

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& format,
                                                    const StoredMatrix& matrix,
                                                    std::int64_t group) {
    const float scale = read_float(matrix.scales, format.scale_type, group);
    return {scale, -scale * static_cast<float>(matrix.offsets[group])};
  }
};

/// One scale for each group, under one global scale for the matrix.
template <class Types, int... GroupSizes>
struct TwoLevelScales : GroupScales<Types, GroupSizes...> {
  static constexpr bool kHasGlobalScale = true;
};

/// See super_block.h. `load_group` counts sub-blocks.
template <int SubBlock, int Middle>
struct SuperBlockScales : GroupScales<TypeList<Float16>, SuperBlock::kColumns> {
  static constexpr bool kHasOffsets = true;
  static constexpr SuperBlock kSuperBlock{SubBlock, Middle};

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& /*format*/,
                                                    const StoredMatrix& matrix,
                                                    std::int64_t sub_block) {
    return SuperBlock{SubBlock, Middle}.load(matrix.scales, matrix.offsets, sub_block);
  }
};

/// Each file in codecs/ derives from this, and adds `kMode`, the format's name in a checkpoint.
template <class ElementCode, class ScaleScheme>
struct BasicCodec : ScaleScheme {
  using Code = ElementCode;
  static constexpr bool kIsScaled = ScaleScheme::ScaleTypes::kSize > 0;
  static constexpr bool kHasSuperBlocks = ScaleScheme::kSuperBlock.sub_block != 0;

  // These switch on kernels that take long to compile and that most formats do not need.

  /// Whether the operators on unpacked weights, such as `gather_qmm`, take the format.
  static constexpr bool kHasUnpackedOps = false;
  /// Whether the GPU has kernels for float32 activations. The CPU always does.
  static constexpr bool kHasGpuFloat32 = false;
  /// Whether Hopper has a kernel that multiplies the format by FP8 activations.
  static constexpr bool kHasGpuFp8 = false;
};

/// Calls `visitor(T{})` with the one of a codec's `ScaleTypes` that `dtype` stands for.
template <class First, class... Rest, class Visitor>
SWITCHGLU_INLINE void visit_scale_type(TypeList<First, Rest...> /*types*/, DType dtype,
                                       const Visitor& visitor) {
  if constexpr (sizeof...(Rest) > 0) {
    if (dtype != kDTypeOf<First>) {
      visit_scale_type(TypeList<Rest...>{}, dtype, visitor);
      return;
    }
  }
  visitor(First{});
}

}  // namespace switchglu
