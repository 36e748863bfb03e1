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
#include <utility>

#include "core/common.h"
#include "cpu/gemm/dequant.h"
#include "cpu/isa/vector.h"
#include "cpu/kernels.h"
#include "cpu/layout.h"

namespace switchglu::cpu {

/// The same place in each of several tiles.
template <int kTiles>
struct Cursor {
  std::array<const std::byte*, kTiles> tiles = {};
  std::ptrdiff_t at = 0;
  std::ptrdiff_t lookahead = 0;  ///< from the bytes being read to those to prefetch
  bool stops_in_l2 = false;      ///< see `Layout`

  /// Returns where a row's element is, if the cursor is at sixteen of them.
  [[nodiscard]] SWITCHGLU_INLINE const std::byte* row(int row, std::ptrdiff_t element_bytes) const {
    return tiles[row / kTileRows] + at + row % kTileRows * element_bytes;
  }

  template <int kRows>
  [[nodiscard]] SWITCHGLU_INLINE Cursor<kRows / kTileRows> microtile(int first_row) const {
    Cursor<kRows / kTileRows> part{.at = at, .lookahead = lookahead, .stops_in_l2 = stops_in_l2};
    for (int i = 0; i < kRows / kTileRows; ++i) part.tiles[i] = tiles[first_row / kTileRows + i];
    return part;
  }

  SWITCHGLU_INLINE void prefetch(int bytes) const {
    stops_in_l2 ? prefetch_to<2>(bytes) : prefetch_to<3>(bytes);
  }

  template <int kLocality>
  SWITCHGLU_INLINE void prefetch_to(int bytes) const {
    for (const std::byte* tile : tiles) {
      for (int line = 0; line < bytes; line += kCacheLine) {
        __builtin_prefetch(tile + at + lookahead + line, 0, kLocality);
      }
    }
  }
};

using BlockCursor = Cursor<kBlockTiles>;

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
    using Decode = Decoder<Simd, typename Codec::Code>;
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

/// What a span has besides its codes.
struct Span {
  BlockRow scales;
  BlockRow offsets;
  bool has_offsets;
  int begin, end;  ///< columns
  int sum_at;      ///< where a staged row holds this span's sum
};

/// A span's decoded codes, laid out like tiles of float32 weights.
struct alignas(kCacheLine) Panel {
  using Column = std::array<float, kTileRows>;
  std::array<std::array<Column, kMaxSpan>, kBlockTiles> tiles;
};

enum class Mode : std::uint8_t { kStream, kStreamIntoPanel, kFromPanel };

/// Bytes of one column of a tile.
template <class Code>
inline constexpr int kColumnBytes = kTileRows * Code::kBits / 8;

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

/// Reads a group's scales or offsets, which are `skip` bytes past the cursor.
template <class Simd, class Codec>
SWITCHGLU_INLINE void load_factors(const BlockCursor& cursor, int skip, DType dtype,
                                   BlockRow& factors) {
  visit_scale_type(typename Codec::ScaleTypes{}, dtype, [&]<class T>(T) {
#pragma GCC unroll 16
    for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
      store<Simd>(&factors[row], load_as_floats<Simd, T>(cursor.row(row, sizeof(T)) + skip));
    }
  });
}

/// Sets a group's offsets from its scales and its zero points.
template <class Simd>
SWITCHGLU_INLINE void load_zero_points(const BlockCursor& cursor, const Layout& layout,
                                       Span& span) {
  constexpr int kWordRows = 8;
  const auto lanes = []<std::uint32_t... kLane>(std::integer_sequence<std::uint32_t, kLane...>) {
    return Words<Simd>{kLane...};
  }(std::make_integer_sequence<std::uint32_t, Simd::kLanes>());
#pragma GCC unroll 16
  for (int row = 0; row < kBlockRows; row += Simd::kLanes) {
    Words<Simd> points = Words<Simd>{} + kSymmetricZeroPoint;
    if (layout.has_zero_points()) {
      const std::byte* words = cursor.row(row, 0) + layout.offsets_at;
      const Words<Simd> rows = lanes + static_cast<std::uint32_t>(row % kTileRows);
      const Words<Simd> low = Words<Simd>{} + load_unaligned<std::uint32_t>(words);
      const Words<Simd> high = Words<Simd>{} + load_unaligned<std::uint32_t>(words + 4);
      points = (rows < kWordRows ? low : high) >> rows % kWordRows * 4 & 15;
    }
    store<Simd>(&span.offsets[row], -load<Simd>(&span.scales[row]) * from_integers<Simd>(points));
  }
}

/// A super-block's scales and integers for a block's rows. See formats/super_block.h.
template <class Simd, SuperBlock kBlock>
class SuperBlockRows {
 public:
  SWITCHGLU_INLINE void read(const BlockCursor& cursor, const Layout& layout) {
    [&]<int... kLane>(std::integer_sequence<int, kLane...>) __attribute__((always_inline)) {
      for (int v = 0; v < kVectors; ++v) {
        using Halves = Vector<std::uint16_t, 2 * Simd::kLanes>;
        const auto both =
            load_unaligned<Halves>(cursor.row(v * Simd::kLanes, SuperBlock::kScaleBytes));
        const auto widen = [](const auto& halves) {
          return load_as_floats<Simd, Float16>(&halves);
        };
        d_[v] = widen(__builtin_shufflevector(both, both, 2 * kLane...));
        dmin_[v] = widen(__builtin_shufflevector(both, both, 2 * kLane + 1 ...));

        const std::byte* words =
            cursor.row(v * Simd::kLanes, SuperBlock::kIntegerBytes) + layout.offsets_at;
        const auto first = load_unaligned<Words<Simd>>(words);
        const auto second = load_unaligned<Words<Simd>>(words + sizeof first);
        low_[v] = __builtin_shufflevector(first, second, 2 * kLane...);
        high_[v] = __builtin_shufflevector(first, second, 2 * kLane + 1 ...);
      }
    }(std::make_integer_sequence<int, Simd::kLanes>());
  }

  SWITCHGLU_INLINE void expand(int sub_block, Span& span) const {
#pragma GCC unroll 16
    for (int v = 0; v < kVectors; ++v) {
      const Floats<Simd> scale =
          d_[v] * from_integers<Simd>(kBlock.scale_of(low_[v], high_[v], sub_block));
      store<Simd>(&span.scales[v * Simd::kLanes], scale);
      store<Simd>(&span.offsets[v * Simd::kLanes],
                  kBlock.has_minimums()
                      ? -dmin_[v] * from_integers<Simd>(kBlock.minimum_of(high_[v], sub_block))
                      : scale * static_cast<float>(-kBlock.middle));
    }
  }

 private:
  static constexpr int kVectors = kBlockRows / Simd::kLanes;

  std::array<Floats<Simd>, kVectors> d_, dmin_;
  std::array<Words<Simd>, kVectors> low_, high_;
};

/// Calls `visitor(span, cursor)` for a block's spans in turn, with the cursor at their codes.
template <class Simd, class Codec, class Visitor>
SWITCHGLU_INLINE void for_each_span(const Block& block, const Visitor& visitor) {
  const Layout layout = block.layout;
  [[maybe_unused]] const Format format = block.spec.format;

  BlockCursor cursor{.stops_in_l2 = layout.prefetch_stops_in_l2};
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    cursor.tiles[tile] = block.expert + block.tile(tile) * layout.tile_bytes;
  }
  const std::ptrdiff_t to_next_block = block.next - (cursor.tiles[0] + layout.tile_bytes);
  Span span;
  span.has_offsets = Codec::kHasOffsets;
  span.sum_at = layout.columns;
  if constexpr (!Codec::kIsScaled) span.scales.fill(1);

  // Near its end, a tile prefetches for its counterpart in the next block.
  const auto look_ahead = [&] {
    const bool is_near_end = cursor.at + layout.prefetch_bytes >= layout.tile_bytes;
    cursor.lookahead = layout.prefetch_bytes + (is_near_end ? to_next_block : 0);
  };
  __builtin_prefetch(block.expert + layout.global_scale_at);

  constexpr int kSpan = Codec::kHasSuperBlocks ? Codec::kSuperBlock.sub_block : kMaxSpan;
  [[maybe_unused]] SuperBlockRows<Simd, Codec::kSuperBlock> super_blocks;
  for (int group = 0; group < layout.columns; group += layout.group_columns) {
    if constexpr (Codec::kHasSuperBlocks) {
      look_ahead();
      cursor.prefetch(kTileRows * (SuperBlock::kScaleBytes + SuperBlock::kIntegerBytes));
      super_blocks.read(cursor, layout);
    } else if constexpr (Codec::kIsScaled) {
      look_ahead();
      cursor.prefetch(kCacheLine);
      if (layout.codes_at > kCacheLine) cursor.prefetch(2 * kCacheLine);
      load_factors<Simd, Codec>(cursor, 0, format.scale_type, span.scales);
      if constexpr (Codec::kHasZeroPoints) {
        load_zero_points<Simd>(cursor, layout, span);
      } else if constexpr (Codec::kHasOffsets) {
        load_factors<Simd, Codec>(cursor, layout.offsets_at, format.offset_type, span.offsets);
      }
    }
    cursor.at += layout.codes_at;

    const int group_end = group + layout.group_columns;
    for (span.begin = group; span.begin < group_end; span.begin = span.end, ++span.sum_at) {
      span.end = std::min(span.begin + kSpan, group_end);
      if constexpr (!Codec::kIsScaled) look_ahead();
      if constexpr (Codec::kHasSuperBlocks) super_blocks.expand((span.begin - group) / kSpan, span);
      visitor(span, cursor);
      cursor.at += std::ptrdiff_t{span.end - span.begin} * kColumnBytes<typename Codec::Code>;
    }
  }
}

/// Adds every span to the totals, streaming the first `kTokens` of the tokens. Each count is a
/// function of its own because it needs every register.
template <class Simd, class Codec, int kTokens>
[[gnu::noinline]] void add_spans(const Block& block, const float* const* inputs, int count,
                                 BlockRow* totals) {
  constexpr Mode kMode = kTokens == kRegisterTokens<Simd> ? Mode::kStreamIntoPanel : Mode::kStream;
  Panel panel;
  for_each_span<Simd, Codec>(
      block, [&](const Span& span, const BlockCursor& cursor) __attribute__((always_inline)) {
        add_span<Simd, typename Codec::Code, kTokens, kMode>(span, cursor, inputs, totals, &panel);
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
