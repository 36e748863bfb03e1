#pragma once

// A *strip* is the rows of a block whose sums are in registers at once. Fewer tokens make it
// taller, so that there are always enough independent sums to hide the latency of an FMA.

#include <algorithm>
#include <array>

#include "cpu/kernels/vector.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

/// Whether there are registers for the sums, for the operands of the shorter side, for what the
/// decoder holds, and for two values on their way.
template <class Simd>
constexpr bool fits(int rows, int tokens, int held = 0) {
  const int vectors = rows / Simd::kLanes;
  return vectors * (tokens + held) + std::min(vectors, tokens) + 2 <= Simd::kRegisters;
}

/// The most tokens that a loop takes at once.
template <class Simd>
inline constexpr int kRegisterTokens = [] {
  int tokens = 6;  // more would run out of registers for their pointers
  while (!fits<Simd>(kTileRows, tokens)) --tokens;
  return tokens;
}();

template <class Simd>
consteval int strip_rows(int tokens, int held) {
  int rows = kBlockRows;
  while (rows > kTileRows && !fits<Simd>(rows, tokens, held)) rows /= 2;
  return rows;
}

template <class Simd, int kRows, int kTokens>
class Strip {
 public:
  /// sum(token, row) += weights(row) * x(token), for each token and each vector's first row.
  template <class Weights, class Input>
  SWITCHGLU_INLINE void add_column(const Weights& weights, const Input& x) {
    // The shorter side waits in registers while the longer one passes.
    if constexpr (kTokens < kVectors) {
      std::array<Floats<Simd>, kTokens> held;
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) held[t] = x(t);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Floats<Simd> passing = weights(v * Simd::kLanes);
#pragma GCC unroll 8
        for (int t = 0; t < kTokens; ++t) sums_[t][v] = Simd::fma(passing, held[t], sums_[t][v]);
      }
    } else {
      std::array<Floats<Simd>, kVectors> held;
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) held[v] = weights(v * Simd::kLanes);
#pragma GCC unroll 8
      for (int t = 0; t < kTokens; ++t) {
        const Floats<Simd> passing = x(t);
#pragma GCC unroll 8
        for (int v = 0; v < kVectors; ++v) sums_[t][v] = Simd::fma(held[v], passing, sums_[t][v]);
      }
    }
  }

  [[nodiscard]] SWITCHGLU_INLINE Floats<Simd> sum(int token, int row) const {
    return sums_[token][row / Simd::kLanes];
  }

 private:
  static constexpr int kVectors = kRows / Simd::kLanes;

  std::array<std::array<Floats<Simd>, kVectors>, kTokens> sums_{};
};

}  // namespace switchglu::cpu
