#pragma once

// One gathered product, as the host describes it to a kernel.

#include <cstddef>
#include <cstdint>

#include "backend/routing.h"
#include "cuda/layout.h"
#include "cuda/runtime.h"
#include "cuda/schedule.h"
#include "switchglu/activation.h"

namespace switchglu::cuda {

inline constexpr int kTokenTile = 8;  ///< the narrow side of an MMA
inline constexpr int kMaxStages = 8;
inline constexpr int kGroupWarps = 4;  ///< in a warpgroup
inline constexpr int kWarpStrips = 2;  ///< that a warp multiplies, but for the latency kernel's

inline constexpr int kLatencyMaxWarps = 16;
inline constexpr int kLatencyOverheadBytes = 6 << 10;  ///< of shared memory, besides its stages

inline constexpr int kStreamWarps = kGroupWarps;  ///< that multiply; one more fetches
inline constexpr int kStreamTokens = 32;          ///< the most in one job
inline constexpr int kStreamThreads = (kStreamWarps + 1) * kWarpSize;
inline constexpr int kStreamBlocks = 3;  ///< on a multiprocessor
inline constexpr int kStreamOverheadBytes = 2688;

inline constexpr int kPrefillWarps = 2 * kGroupWarps;  ///< that multiply; a third group serves them
inline constexpr int kPrefillTokens = 144;             ///< the most in one job
inline constexpr int kPrefillThreads = (kPrefillWarps + kGroupWarps) * kWarpSize;
inline constexpr int kPrefillGranule = 16;  ///< a job costs as much as the next multiple of this
inline constexpr int kPrefillOverheadBytes = 11 << 10;

/// The values between the projections, or before the sum: a row for each pair, padded to whole
/// strips. In float16 each 16 values stand for themselves times 2^exponent, which is 0 unless they
/// would overflow.
struct Hidden {
  void* data = nullptr;
  std::uint8_t* exponents = nullptr;
  /// Each row's largest exponent. Both arrays start at zero, except in a call without a sort, which
  /// has only the first and writes all of it.
  int* largest = nullptr;
};

/// The rows that a product multiplies.
struct Input {
  const void* data = nullptr;
  int pitch = 0;           ///< in elements
  int pairs_per_row = 1;   ///< `top_k` where a token's pairs share one
  bool vectorized = true;  ///< whether every row starts on a multiple of 16 bytes
  /// Set for `Hidden` rows, which after a sort are in the order of `Schedule::pairs`.
  bool is_hidden = false;
  const std::uint8_t* exponents = nullptr;
  const int* largest = nullptr;
};

enum class Epilogue : std::uint8_t {
  kActivate,  ///< two matrices, gate and up, into `hidden`
  kKeep,      ///< gate or up, into `floats`
  kStore,     ///< each pair's row, into `y`
  kWeigh,     ///< each pair's row times its score, into `floats`
  kRound,     ///< the same into `hidden`; prefill only
  kSum,       ///< the sum of those for each token, into `y`; latency only
};

/// Whether a product's rows are in the caller's order of pairs, even after a sort.
constexpr bool is_last(Epilogue epilogue) {
  return epilogue != Epilogue::kActivate && epilogue != Epilogue::kKeep;
}
constexpr bool applies_scores(Epilogue epilogue) {
  return is_last(epilogue) && epilogue != Epilogue::kStore;
}

/// See tiling.h.
struct Tiling {
  int stages = 0;       ///< of a ring in shared memory
  int stage_slabs = 1;  ///< of each strip
  int stage_bytes = 0;
  int slabs_at = 0;       ///< in a stage
  int strip_pitch = 0;    ///< in a stage
  int token_pitch = 0;    ///< in a stage
  int segment_slabs = 0;  ///< latency kernel: of a strip, for each warp
  int columns = 0;        ///< other kernels: tiles for each job
  int warm_bytes = 0;     ///< that each block of those sends for before the sort has finished
  int warm_blocks = 0;    ///< that do so for one pair
};

struct Product {
  Layout layout = {};
  Matrix matrices[2] = {};  ///< the second is up's, or the first again
  Input x = {};
  Routing routing = {};
  /// A later product of the call may read the routing and fetch weights while the previous kernel
  /// still runs.
  bool is_first = true;
  Tiling tiling = {};

  Epilogue epilogue = Epilogue::kStore;
  Activation activation = {};
  Hidden hidden = {};
  float* floats = nullptr;  ///< [pairs, padded rows]
  void* y = nullptr;
};

/// One product, or an activating one and the one of the same format that reads its hidden rows. The
/// counters start at zero.
struct Chain {
  Product products[2] = {};
  int length = 1;
  Schedule schedule = {};
  int* next_tile = nullptr;
  int* progress = nullptr;  ///< [jobs]: the warps that have written their hidden values
};

/// The kernels for a format and activations of type X, each compiled in a file of its own.
template <class X>
Entry<Product> latency_entry(const Format& format);
template <class X>
Entry<Chain> stream_entry(const Format& format);
template <class X>
Entry<Chain> prefill_entry(const Format& format);

}  // namespace switchglu::cuda
