#include "formats/format.h"

#include <fmt/format.h>

namespace switchglu {
namespace {

template <class... Types>
std::vector<DType> dtypes_of(TypeList<Types...> /*types*/) {
  return {kDTypeOf<Types>...};
}

template <class Code>
constexpr std::optional<DType> kCodeType = std::nullopt;
template <class T>
constexpr std::optional<DType> kCodeType<FloatCode<T>> = kDTypeOf<T>;
template <>
constexpr std::optional<DType> kCodeType<E4M3Code> = DType::kE4M3;

template <class Codec>
constexpr float global_scale_divisor() {
  if constexpr (Codec::kHasGlobalScale) return Codec::kGlobalScaleDivisor;
  return 1;
}

template <class... Codec>
std::vector<CodecInfo> describe(TypeList<Codec...> /*codecs*/) {
  std::size_t index = 0;
  return {CodecInfo{.index = index++,
                    .mode = Codec::kMode,
                    .bits = Codec::Code::kBits,
                    .code_type = kCodeType<typename Codec::Code>,
                    .scale_types = dtypes_of(typename Codec::ScaleTypes{}),
                    .group_sizes = {Codec::kGroupSizes.begin(), Codec::kGroupSizes.end()},
                    .has_offsets = Codec::kHasOffsets,
                    .has_global_scale = Codec::kHasGlobalScale,
                    .global_scale_divisor = global_scale_divisor<Codec>()}...};
}

}  // namespace

std::span<const CodecInfo> codecs() {
  // It is never destroyed, since other threads may be in a call while the process exits.
  static const auto& table = *new std::vector<CodecInfo>(describe(Codecs{}));
  return table;
}

std::size_t Format::scale_bytes() const { return info().is_scaled() ? size_of(scale_type) : 0; }
std::size_t Format::offset_bytes() const { return info().has_offsets ? size_of(offset_type) : 0; }

std::string to_string(const Format& format) {
  const CodecInfo& codec = format.info();
  if (codec.code_type && !codec.is_scaled()) return std::string(to_string(*codec.code_type));
  if (codec.group_sizes.size() == 1) return std::string(codec.mode);
  std::string text = fmt::format("{} {}-bit, group {}, {} scales", codec.mode, codec.bits,
                                 format.group_size, to_string(format.scale_type));
  if (codec.has_offsets && format.offset_type != format.scale_type) {
    text += fmt::format(", {} offsets", to_string(format.offset_type));
  }
  return text;
}

}  // namespace switchglu
