#pragma once

#include <algorithm>

#include "cuda/product.h"
#include "formats/format.h"

namespace switchglu::cuda {

template <class X, class... Types>
constexpr DType usual_scale_type(TypeList<Types...> /*types*/) {
  constexpr DType kTypes[] = {kDTypeOf<Types>...};
  return sizeof...(Types) == 1 ? kTypes[0] : kDTypeOf<X>;
}

/// All that a product kernel is compiled for.
///
/// A `GroupSize` other than 0 also fixes the scales' type, to the activations' where the codec
/// leaves a choice. That makes a slab's geometry constant, and its loop a third shorter. With 0,
/// the kernel serves every format of the codec.
template <class CodecType, class XType, int GroupSize>
struct Variant {
  using Codec = CodecType;
  using X = XType;
  static constexpr int kBits = Codec::Code::kBits;
  static constexpr int kSlabColumns = slab_columns(kBits);

  static constexpr bool kIsFixed = GroupSize != 0 || !kIsScaled<Codec>;

  /// The type of the usual scales, or of unscaled weights themselves.
  static constexpr DType kMagnitudeType = [] {
    if constexpr (kIsScaled<Codec>) {
      return usual_scale_type<X>(typename Codec::ScaleTypes{});
    } else {
      return kDTypeOf<typename Codec::Code::Type>;
    }
  }();

  /// Scales are applied after every this many columns.
  static constexpr int kStep = [] {
    if constexpr (kIsScaled<Codec>) {
      return std::min(GroupSize != 0 ? GroupSize : Codec::kGroupSizes.front(), kTileColumns);
    } else {
      return kTileColumns;
    }
  }();

  SWITCHGLU_INLINE static Slab slab(const Layout& layout) {
    constexpr Slab kFixed(kBits, GroupSize, kMagnitudeType,
                          Codec::kHasOffsets ? std::optional(kMagnitudeType) : std::nullopt);
    return kIsFixed ? kFixed : layout.slab;
  }
};

/// Calls `entry_for(Variant{})` with the variant that serves `format`.
template <class X, class EntryFor>
auto select_variant(const Format& format, const EntryFor& entry_for) {
  return visit_codec(format, [&]<class Codec>(Codec) {
    constexpr auto kSizes = Codec::kGroupSizes;
    if constexpr (kSizes.size() == 1 && Codec::ScaleTypes::kSize == 1) {
      return entry_for(Variant<Codec, X, kSizes.front()>{});
    } else {
      // The common case has a variant of its own. float32 need not be quick.
      if constexpr (kSizes.size() > 1 && sizeof(X) == 2) {
        constexpr DType kScales = usual_scale_type<X>(typename Codec::ScaleTypes{});
        const bool usual =
            format.scale_type == kScales && (!Codec::kHasOffsets || format.offset_type == kScales);
        if constexpr (Codec::Code::kBits == 4) {
          if (usual && format.group_size == 32) return entry_for(Variant<Codec, X, 32>{});
        }
        if (usual && format.group_size == 64) return entry_for(Variant<Codec, X, 64>{});
        if (usual && format.group_size == 128) return entry_for(Variant<Codec, X, 128>{});
      }
      return entry_for(Variant<Codec, X, 0>{});
    }
  });
}

}  // namespace switchglu::cuda
