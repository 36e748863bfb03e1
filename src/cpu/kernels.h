#pragma once

// The border between the passes, which are compiled once, and the kernels, which are compiled for
// each instruction set. Kernels know nothing of routing or threads.

#include <array>
#include <cstddef>

#include "cpu/layout.h"
#include "formats/codec_list.h"
#include "ops/activation.h"
#include "ops/attention.h"
#include "ops/delta_rule.h"
#include "ops/indexer.h"
#include "switchglu/activation.h"

namespace switchglu::cpu {

/// The most tokens in an M-tile. It bounds a thread's scratch, which is on its stack, and lets
/// threads share one busy expert.
inline constexpr int kMaxTileM = 96;

/// Attention takes at most so many rows, and keeps a microtile of them in registers.
inline constexpr int kAttentionRows = 32;
inline constexpr int kAttentionMicroRows = 4;

/// One token's outputs from one block.
struct alignas(kCacheLine) BlockRow : std::array<float, kBlockRows> {};

/// Up to `kBlockTiles` neighbouring tiles of one expert's matrix.
struct Block {
  const MatrixSpec& spec;
  const Layout& layout;
  const std::byte* expert;
  int first_tile;
  int last_tile;
  const std::byte* next;  ///< the block that is likely to be read after this one

  /// A short block repeats its last tile.
  [[nodiscard]] SWITCHGLU_INLINE int tile(int i) const {
    return first_tile + i < last_tile ? first_tile + i : last_tile;
  }
};

/// A row's attention over some of the pages: `sums / total`, both times e to the `top`.
struct alignas(kCacheLine) PartialRow {
  std::array<float, kMaxHeadDim> sums;
  float top;
  float total;
};

/// `count` of a query tile's rows from `first` on, over one split of the pages that they see.
struct AttentionTask {
  const QueryTile& tile;
  int kv_head;
  int first;
  int count;
  int split;
  int splits;
  PartialRow* partials;  ///< where the rows go instead of y, if there are several splits
};

/// A *staged* row is a GEMM's input as its codec wants it: a float32 for each column, divided by
/// the power of two that decoding leaves in that column's codes, and then, if the codec has
/// offsets, each span's sum. Other kinds of kernel keep their own form in the same room.
struct CodecKernels {
  /// Stages `count` values as the columns of `row` from `first`. They are whole spans.
  void (*stage)(const Layout& layout, const void* values, DType dtype, int first, int count,
                float* row);
  /// outputs[i] = block * inputs[i] + bias, where the inputs are staged rows. The bits of an output
  /// depend on its own input alone. What it holds past the block's last row means nothing.
  void (*multiply)(const Block& block, const float* const* inputs, int count, BlockRow* outputs);
};

/// An entry is null for a codec that a kind of kernel does not take.
using CodecTable = std::array<CodecKernels, Codecs::kSize>;

struct Kernels {
  CodecTable codecs;
  /// gate[i] = activation(gate[i], up[i])
  void (*activate)(const Activation& activation, BlockRow* gate, const BlockRow* up, int count);
  /// Runs the operator for `count` elements of one row of y, from `column` on.
  void (*gated_activation)(const GatedActivation& op, std::int64_t row, std::int64_t column,
                           int count);
  void (*attend)(const Attention& attention, const AttentionTask& task);
  /// Writes a token's scores of the groups from `first` up to `end`.
  void (*score_groups)(const SelectKeys& op, int token, int first, int end, float* scores);
  /// Runs the operator for one key head of a segment, and so for its value heads.
  void (*delta_rule)(const GatedDeltaRule& op, const Segment& segment, int key_head);
};

// The tables are constant data, so that naming a table runs none of its instructions.
extern const Kernels portable_kernels;
#ifdef __aarch64__
extern const Kernels neon_kernels;
#endif
#ifdef __x86_64__
extern const Kernels avx2_kernels;
extern const Kernels avx512_kernels;
extern const CodecTable avx2_fixed_point_codecs;
extern const CodecTable vnni_fixed_point_codecs;
extern const CodecTable avx2_int8_codecs;
extern const CodecTable vnni_int8_codecs;
extern const CodecTable amx_codecs;
#endif

}  // namespace switchglu::cpu
