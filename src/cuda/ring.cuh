#pragma once

// How slabs and tokens reach shared memory: a ring of stages, each with a barrier that completes
// when its copies have landed. The *team* that shares a ring is one warp or a whole block.

#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "cuda/product.h"
#include "cuda/ptx.cuh"

#ifndef BULK
#define BULK SWITCHGLU_HOPPER
#endif
namespace switchglu::cuda {

__device__ inline int warp_index() { return ptx::uniform(threadIdx.x / kWarpSize); }

/// Addresses in shared memory.
struct Stage {
  std::uint32_t data;
  std::uint32_t barrier;
};

class Ring {
 public:
  using Barriers = std::uint64_t[kMaxStages];

  /// Every thread of the team constructs it, and the team synchronises before it fetches. To fill a
  /// stage, each of its warps calls `fetch_slabs` and each of its threads `fetch_tokens`.
  __device__ Ring(std::byte* memory, Barriers& barriers, const Tiling& tiling, int rank,
                  int team_warps)
      : first_{ptx::uniform(ptx::shared_address(memory)),
               ptx::uniform(ptx::shared_address(barriers))},
        tiling_(tiling) {
    constexpr int kArrivalsPerWarp = kWarpSize + (BULK ? 1 : kWarpSize);
    if (rank < tiling.stages) ptx::barrier_init(stage(rank).barrier, team_warps * kArrivalsPerWarp);
  }

  __device__ Stage stage(int index) const {
    return {first_.data + index * tiling_.stage_bytes, first_.barrier + 8 * index};
  }

  /// Waits for the next stage in turn.
  __device__ Stage next() {
    const Stage current = stage(index_);
    ptx::barrier_wait(current.barrier, parity_);
    if (++index_ == tiling_.stages) {
      index_ = 0;
      parity_ ^= 1;
    }
    return current;
  }

 private:
  Stage first_;
  const Tiling& tiling_;
  int index_ = 0;
  int parity_ = 0;
};

/// A warp fetches one slab of each of its strips, to `offset` in the stage. Hopper's copy engine
/// needs one instruction for each; before it, the lanes copy 16 bytes at a time.
template <int kStrips>
__device__ void fetch_slabs(const Stage& stage, int offset, const Layout& layout,
                            const std::byte* const (&strips)[kStrips], int slab,
                            [[maybe_unused]] std::uint64_t policy) {
  const std::uint32_t to = stage.data + offset;
  const int bytes = layout.bytes_of_slab(slab);
  const unsigned from = slab * layout.slab_bytes;
#if BULK
  if (ptx::elect_one()) {
    ptx::barrier_arrive_expecting(stage.barrier, kStrips * bytes);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_bulk(to + i * layout.slab_bytes, strips[i] + from, bytes, stage.barrier, policy);
    }
  }
#else
#pragma unroll 1
  for (int at = threadIdx.x % kWarpSize * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_16(to + i * layout.slab_bytes + at, strips[i] + from + at);
    }
  }
  ptx::barrier_arrive_after_copies(stage.barrier);
#endif
}

template <class X>
__device__ const X* row_of(const Input& x, int pair) {
  const int row = static_cast<unsigned>(pair) / x.pairs_per_row;
  return static_cast<const X*>(x.data) + std::int64_t{row} * x.pitch;
}

/// A team of `kThreads` fetches a slab's columns of `count` rows, `row(i)`, to `offset` in the
/// stage. Zeros follow a row's end.
template <class V, int kThreads, class Row>
__device__ void fetch_tokens(const Stage& stage, int offset, const Input& x, int count,
                             const Row& row, int slab) {
  using X = typename V::X;
  constexpr int kPieceColumns = 16 / sizeof(X);
  constexpr int kPieces = V::kSlabColumns / kPieceColumns;
  constexpr int kRowsAtOnce = kThreads / kPieces;
  const int piece = threadIdx.x % kPieces;
  const int column = slab * V::kSlabColumns + piece * kPieceColumns;
  const auto for_each_row = [&](const auto& copy) {
#pragma unroll 1
    for (int i = threadIdx.x % kThreads / kPieces; i < count; i += kRowsAtOnce) {
      copy(stage.data + offset + i * V::kRowPitch + 16 * piece, row(i) + column);
      if (kThreads == kWarpSize) break;
    }
  };
  if (x.vectorized) {
    for_each_row(
        [&](std::uint32_t to, const X* from) { ptx::copy_16(to, from, column < x.pitch); });
    ptx::barrier_arrive_after_copies(stage.barrier);
  } else {
    for_each_row([&](std::uint32_t to, const X* from) {
#pragma unroll 1
      for (int i = 0; i < kPieceColumns; ++i) {
        ptx::shared<X>(to)[i] = column + i < x.pitch ? from[i] : X{};
      }
    });
    ptx::barrier_arrive(stage.barrier);
  }
}

}  // namespace switchglu::cuda
