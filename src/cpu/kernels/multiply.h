#pragma once

// A block of weights times a batch of tokens, a span at a time. As many tokens as fit in registers
// *stream*: codes are decoded on their way from memory. If there are more, the decoded span is also
// kept, as a *panel* in the first-level cache, and the others pass over that as in a float32 GEMM.

#include <algorithm>
#include <cstddef>
#include <type_traits>

#include "cpu/kernels.h"
#include "cpu/kernels/span.h"
#include "cpu/kernels/vector.h"

namespace switchglu::cpu {

/// Calls `visitor(n)`, where n is the smaller of `count` and `kMost`, as a constant.
template <int kMost, class Visitor>
SWITCHGLU_INLINE void visit_count(int count, const Visitor& visitor) {
  if constexpr (kMost > 1) {
    if (count < kMost) {
      visit_count<kMost - 1>(count, visitor);
      return;
    }
  }
  visitor(std::integral_constant<int, kMost>{});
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

/// Calls `visitor(span, cursor)` for a block's spans in turn, with the cursor at their codes.
template <class Simd, class Codec, class Visitor>
SWITCHGLU_INLINE void for_each_span(const Block& block, const Visitor& visitor) {
  const Layout layout = block.layout;
  const Format format = block.spec.format;

  BlockCursor cursor{.stops_in_l2 = layout.prefetch_stops_in_l2};
  for (int tile = 0; tile < kBlockTiles; ++tile) {
    cursor.tiles[tile] = block.expert + block.tile(tile) * layout.tile_bytes;
  }
  const std::ptrdiff_t to_next_block = block.next - (cursor.tiles[0] + layout.tile_bytes);
  Span span;
  span.has_offsets = Codec::kHasOffsets;
  span.sum_at = layout.columns;
  if constexpr (!kIsScaled<Codec>) span.scales.fill(1);

  // Near its end, a tile prefetches for its counterpart in the next block.
  const auto look_ahead = [&] {
    const bool is_near_end = cursor.at + layout.prefetch_bytes >= layout.tile_bytes;
    cursor.lookahead = layout.prefetch_bytes + (is_near_end ? to_next_block : 0);
  };
  __builtin_prefetch(block.expert + layout.global_scale_at);

  for (int group = 0; group < layout.columns; group += layout.group_columns) {
    if constexpr (kIsScaled<Codec>) {
      look_ahead();
      cursor.prefetch(kCacheLine);
      if (layout.codes_at > kCacheLine) cursor.prefetch(2 * kCacheLine);
      load_factors<Simd, Codec>(cursor, 0, format.scale_type, span.scales);
    }
    if constexpr (Codec::kHasOffsets) {
      load_factors<Simd, Codec>(cursor, layout.offsets_at, format.offset_type, span.offsets);
    }
    cursor.at += layout.codes_at;

    const int group_end = group + layout.group_columns;
    for (span.begin = group; span.begin < group_end; span.begin = span.end, ++span.sum_at) {
      span.end = std::min(span.begin + kMaxSpan, group_end);
      if constexpr (!kIsScaled<Codec>) look_ahead();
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
