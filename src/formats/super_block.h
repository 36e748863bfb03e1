#pragma once

// ggml's two-level scales. A *super-block* has a float16 scale `d` and a float16 `dmin`, and each
// of its *sub-blocks* has small integers under those:
//
//     with minimums      weight = d * s * code - dmin * m      s and m are unsigned
//     symmetric          weight = d * s * (code - middle)      s is signed, and dmin is 0
//
// ggml's super-block of 256 weights is cut in two here, so that it is a group like any other, and
// one of the GPU's K-tiles. The group's "scale" is then d and dmin, and its "offset" has the
// sub-blocks' integers in two words:
//
//     with minimums      word 0 has each s, and word 1 each m
//     symmetric          each s is a byte

#include <cstdint>

#include "core/floats.h"

namespace switchglu {

struct ScaleAndOffset {
  float scale = 1;
  float offset = 0;
};

struct SuperBlock {
  static constexpr int kColumns = 128;
  static constexpr int kScaleBytes = 4;
  static constexpr int kIntegerBytes = 8;

  int sub_block = 0;  ///< its columns, or 0 in a format without super-blocks
  int middle = 0;     ///< the code of zero, or 0 where there are minimums

  [[nodiscard]] constexpr int sub_blocks() const { return kColumns / sub_block; }
  [[nodiscard]] constexpr bool has_minimums() const { return middle == 0; }

  /// Returns sub-block `index`'s s in two's complement. `Word` may be a vector of words.
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word scale_of(Word low, Word high, int index) const {
    if (has_minimums()) return field(low, index);
    const Word byte = (index < 4 ? low : high) >> index % 4 * 8 & 0xFF;
    return (byte ^ 0x80) - 0x80;
  }
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word minimum_of(Word high, int index) const {
    return field(high, index);
  }

  /// Returns a sub-block's scale and offset, which are exact in float32.
  [[nodiscard]] SWITCHGLU_INLINE ScaleAndOffset expand(float d, float dmin, std::uint32_t low,
                                                       std::uint32_t high, int index) const {
    const float scale = d * static_cast<float>(static_cast<int>(scale_of(low, high, index)));
    return {scale, has_minimums() ? -dmin * static_cast<float>(minimum_of(high, index))
                                  : -scale * static_cast<float>(middle)};
  }

  /// Does the same for sub-block number `index` of arrays in the unpacked layout.
  [[nodiscard]] SWITCHGLU_INLINE ScaleAndOffset load(const std::byte* scales,
                                                     const std::byte* integers,
                                                     std::int64_t index) const {
    const std::byte* halves = scales + index / sub_blocks() * kScaleBytes;
    const std::byte* words = integers + index / sub_blocks() * kIntegerBytes;
    return expand(to_float(load_unaligned<Float16>(halves)),
                  to_float(load_unaligned<Float16>(halves + 2)),
                  load_unaligned<std::uint32_t>(words), load_unaligned<std::uint32_t>(words + 4),
                  static_cast<int>(index % sub_blocks()));
  }

 private:
  template <class Word>
  [[nodiscard]] SWITCHGLU_INLINE Word field(Word word, int index) const {
    const int bits = 32 / sub_blocks();
    return word >> index * bits & ((1U << bits) - 1);
  }
};

}  // namespace switchglu
