#include "formats/format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/refuse.h"
#include "formats/codec_list.h"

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
                    .has_offsets = Codec::kHasOffsets && !Codec::kHasSuperBlocks,
                    .has_zero_points = Codec::kHasZeroPoints,
                    .has_global_scale = Codec::kHasGlobalScale,
                    .global_scale_divisor = global_scale_divisor<Codec>(),
                    .has_unpacked_ops = Codec::kHasUnpackedOps,
                    .has_gpu_fp8 = Codec::kHasGpuFp8,
                    .names_scales = Codec::kNamesScales,
                    .super_block = Codec::kSuperBlock}...};
}

template <class T>
bool contains(const std::vector<T>& values, T value) {
  return std::ranges::find(values, value) != values.end();
}

std::set<int> bits_of(std::string_view mode) {
  std::set<int> bits;
  for (const CodecInfo& codec : codecs()) {
    if (codec.mode == mode) bits.insert(codec.bits);
  }
  return bits;
}

}  // namespace

std::span<const CodecInfo> codecs() {
  // It is never destroyed, since other threads may be in a call while the process exits.
  static const auto& table = *new std::vector<CodecInfo>(describe(Codecs{}));
  return table;
}

std::size_t Format::scale_bytes() const {
  if (info().has_super_blocks()) return info().super_block.header_bytes();
  return info().is_scaled() ? size_of(scale_type) : 0;
}
std::size_t Format::offset_bytes() const { return info().has_offsets ? size_of(offset_type) : 0; }

int Format::packed_offset_bits() const {
  if (is_symmetric) return 0;
  return info().has_zero_points ? info().bits : 8 * static_cast<int>(offset_bytes());
}

std::string to_string(const Format& format) {
  const CodecInfo& codec = format.info();
  if (codec.code_type && !codec.is_scaled()) return std::string(to_string(*codec.code_type));
  if (codec.group_sizes.size() == 1) return std::string(codec.mode);
  std::string text = fmt::format("{} {}-bit, group {}, {} scales", codec.mode, codec.bits,
                                 format.group_size, to_string(format.scale_type));
  if (codec.has_zero_points) return text + (format.is_symmetric ? ", symmetric" : ", zero points");
  if (codec.has_offsets && format.offset_type != format.scale_type) {
    text += fmt::format(", {} offsets", to_string(format.offset_type));
  }
  return text;
}

Format make_format(std::string_view mode, int bits, int group_size, DType dtype) {
  const auto all = codecs();
  const auto count = std::ranges::count(all, mode, &CodecInfo::mode);
  if (count == 0) refuse("unknown mode '{}'", mode);
  const auto codec = std::ranges::find_if(all, [&](const CodecInfo& candidate) {
    if (candidate.mode != mode) return false;
    if (!candidate.is_scaled()) return bits == 0 && candidate.code_type == dtype;
    return bits == 0 ? count == 1 || candidate.bits == 4 : candidate.bits == bits;
  });
  if (codec == all.end()) {
    if (mode == "none") refuse("mode none has no {}-bit form: it keeps the weights' type", bits);
    refuse("mode {} has no {}-bit form, only {}", mode, bits, fmt::join(bits_of(mode), ", "));
  }

  Format format{.codec = codec->index};
  if (codec->is_scaled()) {
    format.group_size = contains(codec->group_sizes, 64) ? 64 : codec->group_sizes.front();
    format.scale_type = contains(codec->scale_types, dtype) ? dtype : codec->scale_types.front();
    if (codec->has_offsets) format.offset_type = format.scale_type;
  }
  if (group_size != 0) {
    if (!contains(codec->group_sizes, group_size)) {
      if (!codec->is_scaled()) refuse("mode {} has no groups", mode);
      refuse("mode {} has no groups of {}, only of {}", mode, group_size,
             fmt::join(codec->group_sizes, ", "));
    }
    format.group_size = group_size;
  }
  return format;
}

std::optional<Format> with_zero_points(const Format& affine, bool is_symmetric) {
  for (const CodecInfo& codec : codecs()) {
    if (codec.has_zero_points && codec.bits == affine.info().bits &&
        contains(codec.scale_types, affine.scale_type)) {
      return Format{codec.index, affine.group_size, affine.scale_type, DType::kUInt8, is_symmetric};
    }
  }
  return std::nullopt;
}

}  // namespace switchglu
