#pragma once

// One gathered product, as the host describes it to a kernel.

#include <cstddef>
#include <cstdint>

#include "backend/routing.h"
#include "cuda/layout.h"
#include "cuda/runtime.h"
#include "switchglu/activation.h"

namespace switchglu::cuda {

inline constexpr int kTokenTile = 8;  ///< the narrow side of an MMA
inline constexpr int kMaxStages = 8;

inline constexpr int kLatencyMaxWarps = 16;

inline constexpr int kStreamWarps = 4;    ///< that multiply; one more fetches
inline constexpr int kStreamStrips = 2;   ///< for each warp
inline constexpr int kStreamTokens = 32;  ///< the most in one job
inline constexpr int kStreamThreads = (kStreamWarps + 1) * kWarpSize;
inline constexpr int kStreamBlocks = 3;  ///< on a multiprocessor

inline constexpr int kPrefillWarps = 8;     ///< that multiply; four more fetch
inline constexpr int kPrefillStrips = 2;    ///< for each warp
inline constexpr int kPrefillTokens = 144;  ///< the most in one job
inline constexpr int kPrefillThreads = (kPrefillWarps + 4) * kWarpSize;
inline constexpr int kPrefillGranule = 16;  ///< a job costs as much as the next multiple of this

/// Whether the 16-bit type `dtype` covers the exponents of `other`.
constexpr bool has_range_of(DType dtype, DType other) {
  return dtype == DType::kBFloat16 || other == DType::kFloat16 || other == DType::kE4M3;
}

/// The rows that a product multiplies.
struct Input {
  const void* data = nullptr;
  int pitch = 0;           ///< in elements
  int pairs_per_row = 1;   ///< `top_k` where a token's pairs share one
  bool vectorized = true;  ///< whether every row starts on a multiple of 16 bytes
  /// Whether the rows are in the order of `Schedule::pairs`, as the prefill kernel writes them.
  bool sorted = false;
  /// Set for `Hidden` rows.
  const std::uint8_t* exponents = nullptr;
};

/// The values between the projections, or before the sum: a row for each pair, padded to whole
/// strips. In float16 each 16 values stand for themselves times 2^exponent, which is 0 unless they
/// would overflow.
struct Hidden {
  void* data = nullptr;
  std::uint8_t* exponents = nullptr;
};

/// Some pairs of one expert, or of none.
struct alignas(16) Job {
  int expert;
  int first;  ///< in `Schedule::pairs`
  int count;
};

/// Pairs sorted by expert.
struct Schedule {
  Job* jobs = nullptr;
  int* pairs = nullptr;
  int* places = nullptr;  ///< of each pair in `pairs`
  int* job_count = nullptr;
};

enum class Epilogue : std::uint8_t {
  kActivate,  ///< two matrices, gate and up, into `hidden`
  kKeep,      ///< into `floats`
  kRound,     ///< into `hidden`; prefill only
  kStore,     ///< each pair's row into `y`
  kSum,       ///< the score-weighted sum of a token's rows into `y`
};

/// What the cost model decides.
struct Tiling {
  int stages = 0;       ///< of a ring in shared memory
  int stage_slabs = 1;  ///< of each strip
  int stage_bytes = 0;
  int strip_pitch = 0;  ///< in a stage
  int token_pitch = 0;  ///< in a stage
  int share_slabs = 0;  ///< latency kernel: of a strip, for each warp
  int columns = 0;      ///< other kernels: tiles for each job
};

struct Product {
  Layout layout = {};
  Matrix matrices[2] = {};  ///< the second is up's, or the first again
  Input x = {};
  Routing routing = {};
  /// Whether an earlier kernel of this call has waited for the routing. The latency kernel then
  /// fetches its weights while the previous kernel still runs.
  bool routing_ready = false;
  Schedule schedule = {};  ///< not for the latency kernel
  Tiling tiling = {};

  Epilogue epilogue = Epilogue::kStore;
  Activation activation = {};
  Hidden hidden = {};
  float* floats = nullptr;  ///< [pairs, padded rows]; for the stream kernel's sum too
  void* y = nullptr;
};

/// One product, or an activating one and the one of the same format that reads its hidden rows. The
/// counters start at zero.
struct Chain {
  Product products[2] = {};
  int length = 1;
  int* next_tile = nullptr;
  int* progress = nullptr;  ///< [jobs], of writing the hidden rows
  int* arrivals = nullptr;  ///< [tokens, warps along y]: pairs that are ready to be summed
};

/// The kernels for a format and activations of type X, each compiled in a file of its own. There is
/// no prefill kernel where X never has the range of the weights.
template <class X>
Entry<Product> latency_entry(const Format& format);
template <class X>
Entry<Chain> stream_entry(const Format& format);
template <class X>
Entry<Product> prefill_entry(const Format& format);

}  // namespace switchglu::cuda
