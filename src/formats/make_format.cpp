#include "formats/make_format.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <set>

#include "core/refuse.h"

namespace switchglu {
namespace {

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

}  // namespace switchglu
