#pragma once

// A codec describes a format to the loader and to the kernels. It joins an element code from
// codes.h to a scale scheme:
//
//     weight = global scale * (scale[group] * Element::value(code) + offset[group])
//
// A back end has one converter for each family of codes and one loader for the scales, so no kernel
// names a format. `load_group` reads a scheme from the unpacked layout, and each back end's loader
// reads it from the packed one.

#include <array>
#include <string_view>
#include <type_traits>

#include "formats/codes.h"
#include "formats/grid.h"
#include "formats/matrix.h"

namespace switchglu {

/// The scheme of plain floating-point weights. The other schemes override some of its members.
struct NoScales {
  /// The types that the scales and, independently, the offsets may have.
  using ScaleTypes = TypeList<>;
  /// How many consecutive weights of a row may share a scale, in ascending order.
  static constexpr std::array<int, 0> kGroupSizes{};
  /// Whether weights have offsets. Those of a super-block follow from its header.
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
template <SuperBlock Block>
struct SuperBlockScales : GroupScales<TypeList<Float16>, SuperBlock::kColumns> {
  static constexpr bool kHasOffsets = Block.has_offsets();
  static constexpr SuperBlock kSuperBlock = Block;

  SWITCHGLU_INLINE static ScaleAndOffset load_group(const Format& /*format*/,
                                                    const StoredMatrix& matrix,
                                                    std::int64_t sub_block) {
    constexpr SuperBlock kBlock = Block;  // A GPU cannot refer to the host's constant.
    return kBlock.load(matrix.scales, sub_block);
  }
};

template <class Code>
struct ElementOf : std::type_identity<Code> {};
template <class Grid>
struct ElementOf<GridCode<Grid>> : std::type_identity<typename GridCode<Grid>::Element> {};

/// Each file in codecs/ derives from this, and adds `kMode`, the format's name in a checkpoint.
template <class StoredCode, class ScaleScheme>
struct BasicCodec : ScaleScheme {
  using Code = StoredCode;
  /// The code of one weight, which is the stored one unless that is a grid's.
  using Element = typename ElementOf<Code>::type;  // NOLINT(*-redundant-typename): Clang 14
  static constexpr bool kHasGrid = Code::kFamily == CodeFamily::kGrid;
  static constexpr bool kIsScaled = ScaleScheme::ScaleTypes::kSize > 0;
  static constexpr bool kHasSuperBlocks = ScaleScheme::kSuperBlock.sub_block != 0;
  /// Whether the scales' tensor is named after the mode, since shapes cannot tell the format.
  static constexpr bool kNamesScales = kHasSuperBlocks || Code::kFamily == CodeFamily::kTable;

  /// Returns the element code of weight 8 * `vector` + `i` of a matrix in the unpacked layout.
  SWITCHGLU_INLINE static std::uint32_t load_code(const StoredMatrix& matrix, std::int64_t vector,
                                                  int i) {
    if constexpr (kHasGrid) {
      constexpr SuperBlock kBlock = ScaleScheme::kSuperBlock;
      constexpr int kRuns = SuperBlock::kColumns / Code::kRunWeights;
      const std::int64_t run = vector / 4;
      const auto words = load_unaligned<std::array<std::uint32_t, Code::kBits>>(
          matrix.codes + run * 4 * Code::kBits);
      const std::byte* header = matrix.scales + run / kRuns * kBlock.header_bytes();
      const std::uint32_t high = Code::high_bits(read_code(header, 32, kBlock.indices_at / 32),
                                                 kBlock.indices_at, run % kRuns);
      return Code::expand(words.data(), high, vector % 4,
                          [](const std::uint16_t* table, std::uint32_t at) {
                            return look_up_halves(table, at);
                          }) >>
                 4 * i &
             15;
    } else {
      return read_code(matrix.codes + vector * Code::kBits, Code::kBits, i);
    }
  }

  // These switch on kernels that take long to compile and that most formats do not need.

  /// Whether the operators on unpacked weights, such as `gather_qmm`, take the format.
  static constexpr bool kHasUnpackedOps = false;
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
