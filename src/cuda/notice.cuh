#pragma once

// All that a block's warps need to know of a tile. It lies in shared memory, so that they never
// wait for global memory between one tile and the next.

#include <algorithm>
#include <cstdint>

#include "cuda/product.h"

namespace switchglu::cuda {

/// One job by one column of strips.
struct Tile {
  int link;  ///< which product of the chain
  int job;
  int column;
  int expert;
  int count;       ///< of tokens; 0 once the queue is empty
  bool is_shared;  ///< whether other jobs read the same weights
  bool is_scaled;  ///< whether any token's float16 input has an exponent
};

struct alignas(16) Token {
  static constexpr int kAbsent = -1;

  const void* input;
  float score;
  int output;  ///< its row, or `kAbsent` past the job's end
};

/// A block has a ring of this many.
inline constexpr int kNotices = 4;

/// One strip's `Matrix::ranges`.
using StripRanges = uint4;

/// Only the prefill kernel has a use for the ranges of a tile's strips.
template <int Tokens, int Strips = 0>
struct Notice {
  static constexpr int kTokens = Tokens;
  static constexpr int kStrips = Strips;

  Tile tile;
  Token tokens[kTokens];
  std::uint8_t exponents[kTokens];  ///< the largest of each float16 input
  StripRanges ranges[std::max(kStrips, 1)];
};

/// A notice as one warp holds it.
struct Assignment : Tile {
  int slot;  ///< in the ring of notices
  const Token* tokens;
  const std::uint8_t* exponents;
  const StripRanges* ranges;
  const Tile* posted;

  /// Holding the tile's fields through a main loop would take registers that it lacks.
  __device__ Assignment read_again() const {
    return {*posted, slot, tokens, exponents, ranges, posted};
  }
};

/// Strip `which` of the two that make up share number `share` of a job: the same strip of gate and
/// up, or neighbours in one matrix.
__device__ inline int warp_strip(const Product& product, int share, int which) {
  return product.epilogue == Epilogue::kActivate ? share : kWarpStrips * share + which;
}

/// Strip `i` of those from share number `share` on. The last stands in for any past it.
__device__ inline int nearest_strip(const Product& product, int share, int i) {
  return min(warp_strip(product, share + i / kWarpStrips, i % kWarpStrips),
             product.layout.strips - 1);
}

}  // namespace switchglu::cuda
