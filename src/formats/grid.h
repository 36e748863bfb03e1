#pragma once

// Vector quantization, as ggml's IQ2 and IQ3 types have it. An index picks a *point* of a grid,
// which gives the magnitudes of 8 or 4 neighbouring weights, and each weight has a sign bit.
//
// A *run* of 32 weights has a byte for each index, and then one word of signs. Indices of more than
// 8 bits have the rest in their super-block's header. Eight weights are a *vector*, and bit 4k + v
// of the signs belongs to weight k of vector v.
//
// A grid has at most 8 magnitudes. So a vector expands to one word of `TableCode`s, which is all
// that a kernel sees of a grid:
//
//     word = the point's nibbles, each the number of a magnitude | the signs, above those numbers

#include <array>
#include <bit>
#include <cstdint>

#include "formats/codes.h"

namespace switchglu {

/// `Grid` has `kMagnitudes` and their `kUnit`, `kPointWeights`, and `kPoints`.
template <class Grid>
struct GridCode {
  static constexpr CodeFamily kFamily = CodeFamily::kGrid;
  static constexpr int kRunWeights = 32;
  static constexpr int kRunIndices = kRunWeights / Grid::kPointWeights;
  /// This is also the number of words in a run.
  static constexpr int kBits = kRunIndices / 4 + 1;
  /// The bits of an index that lie in the header.
  static constexpr int kHighBits = std::countr_zero(Grid::kPoints.size()) - 8;
  static constexpr int kSignBit = std::bit_width(Grid::kMagnitudes.size() - 1);

  struct Levels {
    static constexpr float kUnit = Grid::kUnit;
    static constexpr auto kLevels = [] {
      std::array<std::int8_t, 2 << kSignBit> levels{};
      for (std::size_t i = 0; i < Grid::kMagnitudes.size(); ++i) {
        levels[i] = Grid::kMagnitudes[i];
        levels[i | 1 << kSignBit] = static_cast<std::int8_t>(-Grid::kMagnitudes[i]);
      }
      return levels;
    }();
  };
  using Element = TableCode<Levels>;

  /// As a function's constant, the table is in the memory of whichever device calls this.
  SWITCHGLU_INLINE static const std::uint32_t* points() {
    alignas(64) static constexpr auto kTable = Grid::kPoints;
    return kTable.data();
  }

  /// Moves the high bits of run number `run` down to bit 0, from the header's word that has them.
  template <class Word>
  SWITCHGLU_INLINE static Word high_bits(Word word, int indices_at, int run) {
    return word >> (indices_at % 32 + run * kRunIndices * kHighBits);
  }

  /// Returns the eight element codes of one of a run's vectors. `Word` may be a vector of words,
  /// and `gather(table, indices)` looks those up.
  template <class Word, class Gather>
  SWITCHGLU_INLINE static Word expand(const Word* run, Word high, int vector,
                                      const Gather& gather) {
    constexpr int kVectorPoints = kRunIndices / 4;
    Word codes = (run[kBits - 1] >> vector & 0x11111111) << kSignBit;
    for (int point = 0; point < kVectorPoints; ++point) {
      const int at = vector * kVectorPoints + point;
      const Word low = run[at / 4] >> at % 4 * 8 & 0xFF;
      codes |= gather(points(), low | (high >> at * kHighBits & ((1U << kHighBits) - 1)) << 8)
               << 16 * point;
    }
    return codes;
  }
};

}  // namespace switchglu
