#pragma once

// The `tiled` kernel: a register-blocked GEMM in float32 that dequantizes as it goes. It multiplies
// a block of weights by an M-tile of tokens, a span of K at a time. As many tokens as fit in
// registers *stream*: codes are decoded on their way from memory. If there are more, the decoded
// span is also kept as a *panel* in the L1 cache, and the other tokens pass over that.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/common.h"
#include "cpu/gemm/dequant.h"
#include "cpu/gemm/spans.h"
#include "cpu/isa/vector.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

template <class Simd>
void copy_as_floats(const void* values, DType dtype, int count, float* to) {
  visit_float(dtype, [&]<class T>(T) {
    const T* from = static_cast<const T*>(values);
    int i = 0;
    for (; i + Simd::kLanes <= count; i += Simd::kLanes) {
      store<Simd>(to + i, load_as_floats<Simd, T>(from + i));
    }
    for (; i < count; ++i) to[i] = to_float(from[i]);
  });
}

/// These undo the decoder's factor in each column of a span.
template <class Decode>
inline constexpr std::array<float, kMaxSpan> kInverseFactors = [] {
  std::array<float, kMaxSpan> inverses{};
  for (int i = 0; i < kMaxSpan; ++i) inverses[i] = 1 / Decode::factor(i % Decode::kStep);
  return inverses;
}();

/// See `CodecKernels::stage`.
template <class Simd, class Codec>
void stage(const Layout& layout, const void* values, DType dtype, int first, int count,
           float* row) {
  copy_as_floats<Simd>(values, dtype, count, row + first);
  if constexpr (Codec::kIsScaled) {
    using Decode = Decoder<Simd, typename Codec::Element>;
    constexpr int kLeast =
        Codec::kHasSuperBlocks ? Codec::kSuperBlock.sub_block : Codec::kGroupSizes[0];
    static_assert(kLeast % Decode::kStep == 0 && kLeast % Simd::kLanes == 0);
    float* sums = row + layout.columns + first / layout.span_columns;
    for (float* span = row + first; span < row + first + count; span += layout.span_columns) {
      Floats<Simd> lanes{};
      for (int i = 0; i < layout.span_columns; i += Simd::kLanes) {
        const Floats<Simd> x = load<Simd>(span + i);
        lanes += x;
        store<Simd>(span + i, x * load<Simd>(&kInverseFactors<Decode>[i]));
      }
      if constexpr (Codec::kHasOffsets) {
        float sum = 0;
        for (int lane = 0; lane < Simd::kLanes; ++lane) sum += lanes[lane];
        *sums++ = sum;
      }
    }
  }
}

// A *microtile* is the rows of a block whose sums are in registers at once. Fewer tokens make it
// taller, so that there are always enough independent sums to hide the latency of an FMA.

/// Returns whether there are registers for the sums, for the operands of the shorter side, for what
/// the decoder holds, and for two values on their way.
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
consteval int microtile_rows(int tokens, int held) {
  int rows = kBlockRows;
  while (rows > kTileRows && !fits<Simd>(rows, tokens, held)) rows /= 2;
  return rows;
}

template <class Simd, int kRows, int kTokens>
class Microtile {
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

// The main loop computes this, for each row of a block and each of a few tokens,
//
//     total += scale * (code[0] * x[0] + code[1] * x[1] + ...) + offset * (x[0] + x[1] + ...)
//
// over one span of columns. A lane owns a row and adds its columns in order, so the bits are the
// same however many rows and tokens share the registers, and whether the codes are read packed or
// from a panel of floats.

/// A span's decoded codes, laid out like tiles of float32 weights.
struct alignas(kCacheLine) Panel {
  using Column = std::array<float, kTileRows>;
  std::array<std::array<Column, kMaxSpan>, kBlockTiles> tiles;
};

enum class Mode : std::uint8_t { kStream, kStreamIntoPanel, kFromPanel };

/// totals += scale * sums + offset * the span's sum of x, for the vector of rows at `row`
template <class Simd>
SWITCHGLU_INLINE void add_sums(Floats<Simd> sums, Floats<Simd> x_sum, const Span& span, int row,
                               BlockRow& totals) {
  Floats<Simd> total = load<Simd>(&totals[row]);
  if (span.has_offsets) total = Simd::fma(load<Simd>(&span.offsets[row]), x_sum, total);
  store<Simd>(&totals[row], Simd::fma(load<Simd>(&span.scales[row]), sums, total));
}

template <class Simd, int kRows, int kTokens>
SWITCHGLU_INLINE void add_microtile(const Microtile<Simd, kRows, kTokens>& microtile, int first_row,
                                    const Span& span, const float* const* inputs,
                                    BlockRow* totals) {
#pragma GCC unroll 8
  for (int token = 0; token < kTokens; ++token) {
    const Floats<Simd> x_sum = broadcast<Simd>(span.has_offsets ? inputs[token][span.sum_at] : 0);
#pragma GCC unroll 8
    for (int row = 0; row < kRows; row += Simd::kLanes) {
      add_sums<Simd>(microtile.sum(token, row), x_sum, span, first_row + row, totals[token]);
    }
  }
}

/// Adds the span whose codes are at `start` to the totals of `kTokens` tokens.
template <class Simd, class Code, int kTokens, Mode kMode>
SWITCHGLU_INLINE void add_span(const Span& span, const BlockCursor& start,
                               const float* const* inputs, BlockRow* totals, Panel* panel) {
  using Decode = Decoder<Simd, Code>;
  constexpr int kRows = microtile_rows<Simd>(kTokens, Decode::kHeld);
  constexpr int kStepBytes = Decode::kStep * kColumnBytes<Code>;
  // A microtile of many tokens has no registers left for its words.
  constexpr bool kRereadsWords = Decode::kStep > 1 && Decode::kHeld == 0 && kRows > kTileRows;
  const std::ptrdiff_t columns = span.end - span.begin;
  std::array<const float*, kTokens> x;
  for (int token = 0; token < kTokens; ++token) x[token] = inputs[token] + span.begin;

#pragma GCC unroll 1
  for (int first_row = 0; first_row < kBlockRows; first_row += kRows) {
    Microtile<Simd, kRows, kTokens> microtile;
    auto cursor = start.microtile<kRows>(first_row);
    for (std::ptrdiff_t step = 0; step < columns; step += Decode::kStep) {
      if constexpr (kMode != Mode::kFromPanel) cursor.prefetch(kStepBytes);
      Decode::each_column([&](std::ptrdiff_t i, const auto& decode) __attribute__((always_inline)) {
        if constexpr (kRereadsWords) cursor.at = opaque(cursor.at);
        const auto weights = [&](int row) {
          const Floats<Simd> decoded = decode(cursor.row(row, Decode::kWordBytes));
          if constexpr (kMode == Mode::kStreamIntoPanel) {
            auto& tile = panel->tiles[first_row / kTileRows + row / kTileRows];
            store<Simd>(&tile[step + i][row % kTileRows], decoded);
          }
          return decoded;
        };
        microtile.add_column(weights,
                             [&](int token) { return broadcast<Simd>(x[token][step + i]); });
      });
      // One index for all tiles: the compiler would spend a register on each use of each.
      cursor.at = opaque(cursor.at + kStepBytes);
    }
    add_microtile(microtile, first_row, span, inputs, totals);
  }
}

/// Calls `visitor(n)`, where n is the smaller of `count` and `kMax`, as a constant.
template <int kMax, class Visitor>
SWITCHGLU_INLINE void visit_count(int count, const Visitor& visitor) {
  if constexpr (kMax > 1) {
    if (count < kMax) {
      visit_count<kMax - 1>(count, visitor);
      return;
    }
  }
  visitor(std::integral_constant<int, kMax>{});
}

/// Adds a span that is in the panel to the totals of any number of tokens.
template <class Simd>
[[gnu::noinline]] void add_panel(const Span& span, const Panel& panel, const float* const* inputs,
                                 int count, BlockRow* totals) {
  BlockCursor floats;
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    floats.tiles[tile] = reinterpret_cast<const std::byte*>(panel.tiles[tile].data());
  }
  for (int first = 0; first < count; first += kRegisterTokens<Simd>) {
    visit_count<kRegisterTokens<Simd>>(count - first, [&](auto tokens) {
      add_span<Simd, FloatCode<float>, tokens, Mode::kFromPanel>(span, floats, inputs + first,
                                                                 totals + first, nullptr);
    });
  }
}

/// Adds every span to the totals, streaming the first `kTokens` of the tokens. Each count is a
/// function of its own because it needs every register.
template <class Simd, class Codec, int kTokens>
[[gnu::noinline]] void add_spans(const Block& block, const float* const* inputs, int count,
                                 BlockRow* totals) {
  constexpr Mode kMode = kTokens == kRegisterTokens<Simd> ? Mode::kStreamIntoPanel : Mode::kStream;
  Panel panel;
  for_each_span<Simd, Codec>(block, [&](const Span& span,
                                        const BlockCursor& cursor) __attribute__((always_inline)) {
    add_span<Simd, typename Codec::Element, kTokens, kMode>(span, cursor, inputs, totals, &panel);
    if (kMode == Mode::kStreamIntoPanel && count > kTokens) {
      add_panel<Simd>(span, panel, inputs + kTokens, count - kTokens, totals + kTokens);
    }
  });
}

/// output = total * global scale + bias
template <class Simd>
void finish(const Block& block, int count, const BlockRow* totals, BlockRow* outputs) {
  const auto scale = load_unaligned<float>(block.expert + block.layout.global_scale_at);
  const auto* biases = reinterpret_cast<const float*>(block.expert + block.layout.bias_at);
  for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
    const int in_matrix = block.tile(row / kTileRows) * kTileRows + row % kTileRows;
    const Floats<Simd> bias = block.spec.has_bias ? load<Simd>(biases + in_matrix) : Floats<Simd>{};
    for (int token = 0; token < count; ++token) {
      store<Simd>(&outputs[token][row], load<Simd>(&totals[token][row]) * scale + bias);
    }
  }
}

/// See `CodecKernels::multiply`.
template <class Simd, class Codec>
void multiply(const Block& block, const float* const* inputs, int count, BlockRow* outputs) {
  for (int token = 0; token < count; ++token) outputs[token] = {};
  visit_count<kRegisterTokens<Simd>>(
      count, [&](auto tokens) { add_spans<Simd, Codec, tokens>(block, inputs, count, outputs); });
  finish<Simd>(block, count, outputs, outputs);
}

}  // namespace switchglu::cpu
