#pragma once

// What the host passes to the GEMM kernels. The weights are always the MMA's wide operand, and the
// tokens its narrow one. M counts tokens: an *M-tile* is as many pairs of one expert, or of none,
// as a block multiplies at once.

#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "ops/gather_qmm.h"
#include "switchglu/activation.h"

namespace switchglu::cuda {

inline constexpr int kMmaTokens = 8;  ///< the narrow side of `mma.sync`
inline constexpr int kWarpgroupWarps = 4;
/// A grouped GEMM's warp tile has two N-tiles, so each load of a token serves both.
inline constexpr int kWarpNTiles = 2;
inline constexpr int kMaxStages = 8;

// Each kernel's shape. `kStaticBytes` bounds its static shared memory, which the kernel asserts.

struct GemvShape {
  static constexpr int kMaxWarps = 16;
  static constexpr int kStaticBytes = 2 << 10;
};

struct GroupedMmaShape {
  static constexpr int kConsumerWarps = kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + 1) * kWarpSize;
  static constexpr int kTileM = 32;
  static constexpr int kBlocksPerSm = 3;
  static constexpr int kDescriptorStages = 4;
  static constexpr int kStaticBytes = 2688;
};

struct PrefillMmaShape {
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + 2) * kWarpSize;
  static constexpr int kTileM = 96;  ///< the most whose accumulators fit in 168 registers
  static constexpr int kBlocksPerSm = 1;
  /// More stages would cost 8-bit weights a third of their M-tile.
  static constexpr int kDescriptorStages = 2;
  static constexpr int kStaticBytes = 4 << 10;
  /// The padding spreads eight tokens over all banks.
  static constexpr int token_stride(int bits) { return 2 * tile_k(bits) + 16; }
};

struct GroupedWgmmaShape {
  static constexpr int kConsumerWarps = 2 * kWarpgroupWarps;
  static constexpr int kThreads = (kConsumerWarps + kWarpgroupWarps) * kWarpSize;
  static constexpr int kTileM = 144;  ///< the most whose accumulators fit in the registers
  static constexpr int kStepM = 16;   ///< an expert is cut into M-tiles at multiples of this
  static constexpr int kDescriptorStages = 4;
  static constexpr int kStaticBytes = 11 << 10;
};

/// A narrow block has one N-tile and one MMA's tokens, and so few registers that many fit on an SM.
/// A wide one has an SM to itself, and more of both, so it reads the tokens less often.
struct SkinnyShape {
  static constexpr int kWarps = 8;
  static constexpr int kMaxStages = 4;
  static constexpr int n_tiles(bool is_wide) { return is_wide ? 3 : 1; }
  static constexpr int tile_m(bool is_wide, std::size_t element_bytes) {
    return is_wide ? static_cast<int>(64 / element_bytes) : kMmaTokens;
  }
  static constexpr int blocks_per_sm(bool is_wide, std::size_t element_bytes) {
    return is_wide ? 1 : static_cast<int>(8 / element_bytes);
  }
};

struct UnpackedShape {
  static constexpr int kWarps = 8;
  static constexpr int kThreads = kWarps * kWarpSize;
  static constexpr int kScaleK = 32;  ///< the most columns that share a scale in these kernels
  static constexpr int kTileM = 32;
  static constexpr int kSumStride = kWarps * kTileN + 4;  ///< floats for each token's partial sums
  static constexpr int kStaticBytes = 512;
};

/// Up to `kMaxMTiles` M-tiles of one expert. The scheduler runs them side by side, so that they
/// share the expert's weights in the L2 cache.
struct alignas(16) SwizzleGroup {
  static constexpr int kMaxMTiles = 8;

  int expert;
  int first;  ///< in `SortedRouting::pairs`
  int count;  ///< of pairs
  std::uint16_t first_m_tile;
  std::uint8_t m_tiles;
  std::uint8_t tile_m;  ///< the pairs in every M-tile but the last
};

struct alignas(8) ScoredPair {
  int pair;
  float score;  ///< 0 where the pair has no expert
};

/// What the sort makes of a routing. It plays the part of vLLM's `moe_align_block_size`.
struct SortedRouting {
  ScoredPair* pairs = nullptr;     ///< sorted by expert
  SwizzleGroup* groups = nullptr;  ///< for each M-tile, the group that it is in
  int* m_tile_count = nullptr;
};

/// The activations between the projections, or before the sum: a row for each pair, padded to whole
/// N-tiles. dequant/float16_range.cuh explains the exponents.
struct Intermediate {
  void* data = nullptr;
  std::uint8_t* exponents = nullptr;
  /// Each row's largest exponent. Both arrays start at zero, except in a call without a sort, which
  /// has only the first and writes all of it.
  int* largest = nullptr;
};

/// The rows that a GEMM multiplies.
struct GemmInput {
  const void* data = nullptr;
  int stride = 0;          ///< in elements
  int pairs_per_row = 1;   ///< `top_k` where a token's pairs share one
  bool vectorized = true;  ///< whether every row starts on a multiple of 16 bytes
  /// Set for `Intermediate` rows, which after a sort are in the order of `SortedRouting::pairs`.
  bool is_intermediate = false;
  const std::uint8_t* exponents = nullptr;
  const int* largest = nullptr;  ///< as in `Intermediate`, or the exponent of each FP8 row's scale
};

enum class Epilogue : std::uint8_t {
  kActivate,      ///< applies the gated activation to gate and up, into `intermediate`
  kSquareRelu,    ///< applies squared ReLU to up alone, into `intermediate`
  kStoreFloat32,  ///< stores gate or up in `floats`
  kStore,         ///< stores each pair's row in `y`
  kScaleFloat32,  ///< stores each pair's row times its routing weight in `floats`
  kScaleRounded,  ///< the same in 16 bits, in `intermediate`; only in the prefill kernels
  kScaleAndSum,   ///< sums those for each token, into `y`; only in the GEMV
};

/// Returns whether a GEMM writes its rows in the caller's order of pairs, even after a sort.
constexpr bool is_last(Epilogue epilogue) { return epilogue >= Epilogue::kStore; }
constexpr bool applies_scores(Epilogue epilogue) {
  return is_last(epilogue) && epilogue != Epilogue::kStore;
}

/// How a kernel divides a GEMM among its blocks, and their shared memory into pipeline stages.
struct Tiling {
  int stages = 0;
  int stage_k_tiles = 1;  ///< of each N-tile
  int stage_bytes = 0;
  // These three are in bytes, within a stage.
  int weights_start = 0;
  int n_tile_stride = 0;
  int token_stride = 0;

  int warp_k_tiles = 0;     ///< in the GEMV, each warp's split of K
  int n_blocks = 0;         ///< in a grouped GEMM, the work tiles of each M-tile
  int prefetch_bytes = 0;   ///< that each of its blocks prefetches before the sort has finished
  int prefetch_blocks = 0;  ///< that do so for one pair
};

struct GemmParams {
  Layout layout = {};
  WeightParts weights[2] = {};  ///< the second is up's, or the first again
  GemmInput x = {};
  Routing routing = {};
  /// A later GEMM of the call may read the routing and load weights before its PDL wait.
  bool is_first = true;
  /// A GEMV after another of the same x may also read that before its PDL wait.
  bool shares_input = false;
  Tiling tiling = {};

  Epilogue epilogue = Epilogue::kStore;
  Activation activation = {};
  Intermediate intermediate = {};
  float* floats = nullptr;  ///< [pairs, padded N]
  void* y = nullptr;
  DeferredNorms norms = {};  ///< only in the GEMV
};

/// One grouped GEMM, or two back to back in one launch: gate and up, and then a down of the same
/// format. The counters start at zero.
struct GroupedParams {
  GemmParams gemms[2] = {};
  int gemm_count = 1;
  SortedRouting sorted = {};
  int* next_tile = nullptr;
  int* finished_warps = nullptr;  ///< [M-tiles]: those that have written their activations
};

struct SkinnyParams {
  Layout layout;
  WeightParts weights;
  GemmInput x;
  int tokens = 0;
  void* y = nullptr;
  DType y_type = DType::kFloat32;
  int tile_m = 0;
  Tiling tiling = {};        ///< of each warp's own pipeline
  DeferredNorms norms = {};  ///< only in a narrow block
};

/// A block's shared memory in the GEMM on unpacked weights: some columns of its weights and of its
/// tokens. Starts and strides are in bytes.
struct UnpackedStage {
  int n_tiles = 0;  ///< that the block owns; a power of two
  int columns = 0;  ///< a power of two, and a multiple of every group size
  int code_stride = 0;
  int groups_start = 0;  ///< a scale and an offset for each group, in float32
  int group_stride = 0;
  int tokens_start = 0;
  int token_stride = 0;
};

/// A chunk of the rows of an `UnpackedGemm`.
struct UnpackedParams {
  UnpackedGemm op;
  int first_row = 0;
  SortedRouting sorted = {};  ///< only the grouped kernel reads this and `stage`
  GemmInput x = {};
  int group_shift = 0;      ///< log2 of the group size
  bool wide_codes = false;  ///< whether every row of codes starts on a multiple of 16 bytes
  UnpackedStage stage = {};
};

}  // namespace switchglu::cuda
