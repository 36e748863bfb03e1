#pragma once

// One gathered product, as the host describes it to the latency and the stream kernel.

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

inline constexpr int kStreamWarps = 4;
inline constexpr int kStreamStrips = 2;       ///< for each warp
inline constexpr int kStreamTokens = 32;      ///< the most in one job
inline constexpr int kStreamScanPairs = 256;  ///< the most pairs that blocks search unsorted

/// One token's share of a stage. The padding spreads eight rows over all banks.
constexpr int staged_row_bytes(int bits, std::size_t element_bytes) {
  return (slab_columns(bits) + 8) * static_cast<int>(element_bytes);
}

/// The rows that a product multiplies.
struct Input {
  const void* data = nullptr;
  int pitch = 0;           ///< in elements
  int pairs_per_row = 1;   ///< `top_k` where a token's pairs share one
  bool vectorized = true;  ///< whether every row starts on a multiple of 16 bytes
  /// Set for float16 `Hidden` rows.
  const std::uint8_t* exponents = nullptr;
};

/// The values between the projections: a row for each pair, padded to whole strips. In float16 each
/// 16 values stand for themselves times 2^exponent, which is 0 unless they would overflow.
struct Hidden {
  void* data = nullptr;
  std::uint8_t* exponents = nullptr;
};

/// Up to `kStreamTokens` pairs of one expert, or of none.
struct alignas(16) Job {
  int expert;
  int first;  ///< in `Schedule::pairs`
  int count;  ///< 0 in the table's unused end
};

/// Pairs sorted by expert.
struct Schedule {
  Job* jobs = nullptr;
  int* pairs = nullptr;
};

enum class Epilogue : std::uint8_t {
  kActivate,  ///< two matrices, gate and up, into `hidden`
  kKeep,      ///< into `floats`
  kStore,     ///< each pair's row into `y`
  kSum,       ///< the score-weighted sum of a token's rows into `y`
};

/// What the cost model decides.
struct Tiling {
  int stages = 0;      ///< of a ring in shared memory
  int split = 1;       ///< latency kernel: warps that share a strip's slabs
  int passes = 1;      ///< stream kernel: blocks of rows that a block does in turn
  int job_tokens = 0;  ///< stream kernel: a multiple of `kTokenTile`
  int stage_bytes = 0;
  std::uint64_t policy = 0;
};

struct Product {
  Layout layout = {};
  Matrix matrices[2] = {};  ///< the second is up's, or the first again
  Input x = {};
  Routing routing = {};
  /// Whether an earlier kernel of this call has waited for the routing and the schedule. Weights
  /// may then be fetched while the previous kernel still runs.
  bool routing_ready = false;
  Schedule schedule = {};  ///< null for up to `kStreamScanPairs` pairs
  Tiling tiling = {};

  Epilogue epilogue = Epilogue::kStore;
  Activation activation = {};
  Hidden hidden = {};
  float* floats = nullptr;  ///< [pairs, padded rows]; for the stream kernel's sum too
  void* y = nullptr;
  /// Pairs that have finished, for each token and column of blocks in the stream kernel's sum. The
  /// activating product clears them.
  int* arrivals = nullptr;
  int arrival_count = 0;
};

/// The kernels for a format and activations of type X, each compiled in a file of its own.
template <class X>
Entry<Product> latency_entry(const Format& format);
template <class X>
Entry<Product> stream_entry(const Format& format);

}  // namespace switchglu::cuda
