#pragma once

// Element codes: what the bits of one stored weight mean before any scale. Each back end knows how
// to decode these families quickly, and every codec is built on one of them. grid.h has the last.

#include <array>
#include <cstdint>

#include "core/floats.h"

namespace switchglu {

enum class CodeFamily : std::uint8_t { kUnsigned, kMiniFloat, kFloat, kTable, kGrid };

/// The codes that share a scale fill whole words of `WordBits`.
template <int Bits, int WordBits = 32>
struct UnsignedCode {
  static constexpr CodeFamily kFamily = CodeFamily::kUnsigned;
  static constexpr int kBits = Bits;

  SWITCHGLU_INLINE static float value(std::uint32_t code) { return static_cast<float>(code); }
};

/// A sign, an exponent and a mantissa. E4M3's two NaN codes are refused at load, so kernels may
/// treat every code as finite.
template <int Exponent, int Mantissa>
struct MiniFloatCode {
  static constexpr CodeFamily kFamily = CodeFamily::kMiniFloat;
  static constexpr int kExponent = Exponent;
  static constexpr int kMantissa = Mantissa;
  static constexpr int kExponentBias = (1 << (Exponent - 1)) - 1;
  static constexpr int kBits = 1 + Exponent + Mantissa;

  SWITCHGLU_INLINE static float value(std::uint32_t code) {
    return finite_minifloat<Exponent, Mantissa>(code);
  }
};

/// It is small enough to be looked up like a `TableCode`.
struct E2M1Code : MiniFloatCode<2, 1> {
  static constexpr std::array<std::int8_t, 16> kLevels{0, 1,  2,  3,  4,  6,  8,  12,
                                                       0, -1, -2, -3, -4, -6, -8, -12};
  static constexpr float kUnit = 0.5F;
};
using E4M3Code = MiniFloatCode<4, 3>;

/// float, Float16 or BFloat16 as it is.
template <class T>
struct FloatCode {
  using Type = T;
  static constexpr CodeFamily kFamily = CodeFamily::kFloat;
  static constexpr int kBits = 8 * sizeof(T);

  SWITCHGLU_INLINE static float value(std::uint32_t code) {
    return to_float(load_unaligned<T>(&code));
  }
};

/// Picks one of 8 or 16 `Levels::kLevels`, which count in a power of two, `Levels::kUnit`.
template <class Levels>
struct TableCode : Levels {
  static constexpr CodeFamily kFamily = CodeFamily::kTable;
  static constexpr int kBits = 4;

  SWITCHGLU_INLINE static float value(std::uint32_t code) {
    static constexpr auto kTable = Levels::kLevels;  // so that a GPU has it too
    return Levels::kUnit * static_cast<float>(kTable[code % kTable.size()]);
  }
};

template <class Code>
concept HasLevels = requires { Code::kLevels; };

/// Code number `index` of a little-endian bit stream at any alignment. Reads no byte beyond it.
SWITCHGLU_INLINE std::uint32_t read_code(const std::byte* stream, int bits, std::int64_t index) {
  const std::int64_t first_bit = index * bits;
  const int skip = static_cast<int>(first_bit & 7);
  std::uint64_t window = 0;
  for (int byte = 0; 8 * byte < skip + bits; ++byte) {
    window |= static_cast<std::uint64_t>(stream[first_bit / 8 + byte]) << (8 * byte);
  }
  return static_cast<std::uint32_t>((window >> skip) & ((std::uint64_t{1} << bits) - 1));
}

}  // namespace switchglu
