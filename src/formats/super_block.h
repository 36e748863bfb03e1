#pragma once

// ggml's two-level scales. A *super-block* has a float16 scale `d`, and each of its *sub-blocks*
// has a small integer `s` under that:
//
//     with minimums      weight = d * s * code - dmin * m
//     without            weight = d * s * (code - middle)
//
// ggml's super-block of 256 weights is cut in two here, so that it is a group like any other, and
// one of the GPU's K-tiles. Where another group has its scale, a super-block has a *header* of up
// to three words:
//
//     bits 0 to 15       d
//     bits 16 to 31      any dmin
//     from `scales_at`   each s, in `scale_bits`
//     word 2             any m, likewise
//     from `indices_at`  the bits of a grid's indices that do not fit their bytes; see grid.h

#include <algorithm>
#include <array>
#include <cstdint>

#include "core/floats.h"

namespace switchglu {

struct ScaleAndOffset {
  float scale = 1;
  float offset = 0;
};

struct SuperBlock {
  static constexpr int kColumns = 128;
  static constexpr int kMaxWords = 3;

  /// `Word` may be a vector of words, with a lane for each row.
  template <class Word>
  using Header = std::array<Word, kMaxWords>;

  /// How s is stored. An odd s is stored without its lowest bit.
  enum class Scales : std::uint8_t { kUnsigned, kSigned, kOdd };

  int sub_block = 0;  ///< its columns, or 0 in a format without super-blocks
  int words = 0;      ///< in a header
  Scales scales = Scales::kUnsigned;
  int scale_bits = 0;
  int scales_at = 32;
  bool has_minimums = false;
  int middle = 0;  ///< the code that stands for zero
  int indices_at = 0;

  [[nodiscard]] constexpr int sub_blocks() const { return kColumns / sub_block; }
  [[nodiscard]] constexpr int header_bytes() const { return 4 * words; }
  [[nodiscard]] constexpr bool has_offsets() const { return has_minimums || middle != 0; }

  /// Returns a sub-block's s in two's complement.
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word scale_of(const Header<Word>& header, int index) const {
    const Word stored = field(header, scales_at, index);
    if (scales == Scales::kUnsigned) return stored;
    const std::uint32_t sign = 1U << (scale_bits - 1);
    return scales == Scales::kOdd ? 2 * stored + 1 : (stored ^ sign) - sign;
  }
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word minimum_of(const Header<Word>& header, int index) const {
    return field(header, 64, index);
  }

  /// Returns a sub-block's scale and offset, which are exact in float32.
  [[nodiscard]] SWITCHGLU_INLINE ScaleAndOffset expand(const Header<std::uint32_t>& header,
                                                       int index) const {
    const auto half = [&](int shift) {
      return to_float(Float16{static_cast<std::uint16_t>(header[0] >> shift)});
    };
    const float scale = half(0) * static_cast<float>(static_cast<int>(scale_of(header, index)));
    return {scale, has_minimums ? -half(16) * static_cast<float>(minimum_of(header, index))
                                : -scale * static_cast<float>(middle)};
  }

  /// Does the same for sub-block number `index` of a matrix in the unpacked layout.
  [[nodiscard]] SWITCHGLU_INLINE ScaleAndOffset load(const std::byte* headers,
                                                     std::int64_t index) const {
    const std::byte* from = headers + index / sub_blocks() * header_bytes();
    Header<std::uint32_t> header{};
    for (std::ptrdiff_t i = 0; i < words; ++i)
      header[i] = load_unaligned<std::uint32_t>(from + 4 * i);
    return expand(header, static_cast<int>(index % sub_blocks()));
  }

 private:
  /// Registers cannot be indexed, so fields that fill two words are selected from both.
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word field(const Header<Word>& header, int at, int index) const {
    const int shift = at % 32 + index * scale_bits;
    const bool is_in_second = sub_blocks() * scale_bits > 32 && shift >= 32;
    const Word first = header[at / 32];
    const Word second = header[std::min(at / 32 + 1, kMaxWords - 1)];
    return (is_in_second ? second : first) >> shift % 32 & ((1U << scale_bits) - 1);
  }
};

}  // namespace switchglu
