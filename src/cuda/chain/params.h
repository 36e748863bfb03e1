#pragma once

// What the host passes to the persistent kernel of a `GemvChain`, and how it divides the work. It
// needs no CUDA, so every build tests it against made-up cards.

#include <cstddef>
#include <cstdint>
#include <optional>

#include "core/context.h"
#include "cuda/divisor.h"
#include "cuda/params.h"
#include "ops/gemv_chain.h"

namespace switchglu::cuda {

struct ChainShape {
  static constexpr int kWarpgroups = 3;
  static constexpr int kConsumerWarps = kWarpgroups * kWarpgroupWarps;
  static constexpr int kConsumerThreads = kConsumerWarps * kWarpSize;
  static constexpr int kEpilogueWarps = 3;
  static constexpr int kEpilogueThreads = kEpilogueWarps * kWarpSize;
  static constexpr int kThreads = kConsumerThreads + kEpilogueThreads + kWarpSize;
  /// More stages would make the items shorter, and each item has a cost of its own.
  static constexpr int kStages = 2;
  static constexpr int kMaxRouterParts = 4;
  static constexpr int kMaxExperts = 512;
  static constexpr int kStaticBytes = 5632;         ///< of shared memory, for `chain::Storage`
  static constexpr int kDeltaRuleBytes = 28 << 10;  ///< that a block of the recurrent kernel needs
  static constexpr int kChunkBytes = 16;
};

/// One GEMV of the chain.
///
/// A *task* is one N-tile of its result: for all tokens in a dense GEMV, and for one in the
/// experts'. An *item* is a warp's part of a task, which is a split of one N-tile of weights.
struct ChainGemv {
  /// Up to `kInput`, these are also the GEMVs' indices. Further input projections follow, and then
  /// the projections of any hyper-connections to their low rank and back.
  enum Role : std::uint8_t { kOutput, kRouter, kGateUp, kDown, kInput, kReduce, kExpand };

  Role role = kOutput;
  int config = 0;  ///< see `chain::Configs`
  Layout layout;
  WeightParts weights[2];  ///< the second is up's

  // x's rows are padded with zeros to whole K-tiles. Several tokens' rows have one chunk more,
  // which spreads them over the banks. Only the output projection's x lacks that padding.
  const std::byte* x = nullptr;
  int x_stride = 0;  ///< in bytes
  int x_chunks = 0;  ///< that a block copies; 0 where x is already there, or is not in the exchange
  int x_group_stride = 0;  ///< from the rows that one group of blocks copies to the next group's
  const float* squares = nullptr;  ///< of the norm that x lacks, where this GEMV is its first
  float epsilon = 0;

  // The blocks form a group for each token of the experts, for each stream of `kReduce`, or else
  // one. A group deals its tasks.
  int first_block = 0;
  Divisor groups = {}, group_blocks = {};
  int tasks = 0;
  /// Gate and up have one for each of a token's experts, and the router for each part of K.
  Divisor n_tile_tasks = {};
  int task_k_tiles = 0;
  Divisor task_tokens = {};
  int group_k_tiles = 0;  ///< from one stream's K-tiles to the next one's, in `kReduce`
  int part_n_tiles = 0;   ///< from one stream's N-tiles to the next one's, in `kExpand`

  int item_k_tiles = 0;
  Divisor splits = {}, task_items = {}, stage_items = {};

  void* y = nullptr;                ///< the norm's x, where the GEMV ends in one
  int y_stride = 0;                 ///< in elements
  const float* residual = nullptr;  ///< to which that norm adds the result
  DeferredNorm norm = {};
  Format format = {};
};

struct ChainParams {
  /// With hyper-connections, this leaves room for two input projections.
  static constexpr int kMaxGemvs = 10;
  static_assert(kMaxGemvs >= ChainGemv::kInput + GemvChain::kMaxInputProjections);

  ChainGemv gemvs[kMaxGemvs];
  int gemv_count = 0;
  int inputs_end = 0;                  ///< the index after the last input projection
  std::uint8_t order[kMaxGemvs] = {};  ///< the indices, as the GEMVs run
  float* injections = nullptr;         ///< see `ChainStreams`
  int tokens = 0;
  TopK top_k;
  Activation activation;
  ChainCache cache;
  std::uint32_t* host_outcome = nullptr;  ///< in the exchange; see misses.cuh

  // Shared memory has a GEMV's x, the items' sums, and the pipeline's stages.
  int sums_start = 0;
  int stages_start = 0;
  int stage_bytes = 0;

  std::byte* next_buffer = nullptr;  ///< of the exchange, which this chain empties for the next
  int buffer_chunks = 0;
  // These fill the time in which the memory would stand idle, ahead of the routing.
  bool prefetches_inputs = false;
  bool prefetches_likely_experts = false;
};
static_assert(sizeof(ChainParams) <= 4096, "CUDA 12.0 passes no more to a kernel");

struct ChainLaunch {
  ChainParams params;
  Grid grid;
};

/// Returns nothing for a chain that the kernel does not take, or that is quicker in launches of its
/// own.
std::optional<ChainLaunch> tile_chain(const GemvChain& chain, const OpContext& context,
                                      const Gpu& gpu);

}  // namespace switchglu::cuda
