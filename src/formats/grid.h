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

/// Looks up the two indices in a word's halves, one after the other.
SWITCHGLU_INLINE std::uint32_t look_up_halves(const std::uint16_t* table, std::uint32_t indices) {
  return table[indices & 0xFFFF] | std::uint32_t{table[indices >> 16]} << 16;
}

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

  static constexpr int kPoints = Grid::kPoints.size();

  /// Returns the points in 16 bits each. A point of 8 weights has the numbers of its last four in
  /// the nibbles' upper halves. As a function's constant, the table is in the memory of whichever
  /// device calls this.
  SWITCHGLU_INLINE static const std::uint16_t* points() {
    alignas(64) static constexpr auto kTable = kShortPoints;
    return kTable.data();
  }

  /// Moves the high bits of run number `run` down to bit 0, from the header's word that has them.
  template <class Word>
  SWITCHGLU_INLINE static Word high_bits(Word word, int indices_at, int run) {
    return word >> (indices_at % 32 + run * kRunIndices * kHighBits);
  }

  /// Returns the eight element codes of one of a run's vectors. `Word` may be a vector of words.
  /// `look_up(points(), indices)` gives the points of the two indices in a word's halves.
  template <class Word, class LookUp>
  SWITCHGLU_INLINE static Word expand(const Word* run, Word high, int vector,
                                      const LookUp& look_up) {
    const int pair = kRunIndices == 8 ? vector : vector / 2;
    const Word bytes = run[pair / 2] >> pair % 2 * 16 & 0xFFFF;
    const Word rests = high >> pair * 2 * kHighBits & ((1U << 2 * kHighBits) - 1);
    constexpr std::uint32_t kRests = ((1U << kHighBits) - 1) * 0x01000100;
    Word numbers = look_up(points(), ((bytes | bytes << 8) & 0x00FF00FF) |
                                         ((rests << 8 | rests << (24 - kHighBits)) & kRests));
    if constexpr (kRunIndices == 4) {
      const Word own = numbers >> vector % 2 * 16 & 0xFFFF;
      numbers = (own | own << 14) & 0x33333333;
    }
    return numbers | (run[kBits - 1] >> vector & 0x11111111) << kSignBit;
  }

 private:
  static constexpr auto kShortPoints = [] {
    std::array<std::uint16_t, kPoints> shorts{};
    for (int i = 0; i < kPoints; ++i) shorts[i] = Grid::kPoints[i] | Grid::kPoints[i] >> 16 << 2;
    return shorts;
  }();
};

}  // namespace switchglu
