#pragma once

// How slabs and tokens reach shared memory: a ring of stages, each with a barrier that completes
// when its copies have landed. A *team* of one or more warps fills a ring. It may read the stages
// itself, or leave that to other warps, which then release each stage.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "cuda/product.h"
#include "cuda/ptx.cuh"

namespace switchglu::cuda {

__device__ inline int uniform(int value) { return static_cast<int>(ptx::uniform(value)); }
__device__ inline Job uniform(const Job& job) {
  return {uniform(job.expert), uniform(job.first), uniform(job.count)};
}

__device__ inline int warp_index() { return ptx::uniform(threadIdx.x / kWarpSize); }

/// Addresses in shared memory.
struct Stage {
  std::uint32_t data;
  std::uint32_t barrier;
};

class Ring {
 public:
  using Barriers = std::uint64_t[kMaxStages];

  /// Its users all construct it, `rank` being a thread's number among them, and then synchronise.
  /// To fill a stage, each of its warps calls `fetch_slabs` and each of its threads `fetch_pieces`.
  __device__ Ring(std::byte* memory, Barriers& barriers, const Tiling& tiling, int rank,
                  int team_warps)
      : first_{ptx::uniform(ptx::shared_address(memory)),
               ptx::uniform(ptx::shared_address(barriers))},
        tiling_(tiling) {
    constexpr int kArrivalsPerWarp = kWarpSize + 1;
    if (rank < tiling.stages) ptx::barrier_init(stage(rank).barrier, team_warps * kArrivalsPerWarp);
  }

  __device__ Stage stage(int index) const {
    return {first_.data + index * tiling_.stage_bytes, first_.barrier + 8 * index};
  }

  /// Of the next stage in turn.
  __device__ int index() const { return index_; }

  /// Waits until the next stage in turn is full.
  __device__ Stage next() {
    ptx::barrier_wait(stage(index_).barrier, parity_);
    return advance();
  }

  // Where other warps than the team read the stages, a second row of barriers follows the first.

  __device__ void init_releases(int rank, int reading_warps) const {
    if (rank < tiling_.stages)
      ptx::barrier_init(release_barrier(stage(rank)), reading_warps * kWarpSize);
  }

  /// Each reading thread says when it has finished with the stage.
  __device__ void release(const Stage& stage) const { ptx::barrier_arrive(release_barrier(stage)); }

  /// The team waits until the next stage in turn may be filled.
  __device__ Stage next_free() {
    ptx::barrier_wait(release_barrier(stage(index_)), parity_ ^ 1);
    return advance();
  }

 private:
  __device__ static std::uint32_t release_barrier(const Stage& stage) {
    return stage.barrier + sizeof(Barriers);
  }

  __device__ Stage advance() {
    const Stage current = stage(index_);
    if (++index_ == tiling_.stages) {
      index_ = 0;
      parity_ ^= 1;
    }
    return current;
  }

  Stage first_;
  const Tiling& tiling_;
  int index_ = 0;
  int parity_ = 0;
};

/// A warp completes its part of a stage without fetching anything.
__device__ inline void arrive_empty(const Stage& stage) {
  ptx::barrier_arrive(stage.barrier);
  if (threadIdx.x % kWarpSize == 0) ptx::barrier_arrive(stage.barrier);
}

/// A warp fetches the same `count` slabs of each of its strips, to `offset` in the stage. Hopper's
/// copy engine needs one instruction for each strip; before it, the lanes copy 16 bytes at a time.
template <class V, int kStrips>
__device__ void fetch_slabs(const Stage& stage, int offset, const Product& product,
                            const std::byte* const (&strips)[kStrips], int first, int count) {
  const int slab_bytes = V::slab(product.layout).bytes;
  const std::uint32_t to = stage.data + offset;
  const int pitch = product.tiling.strip_pitch;
  const unsigned from = first * slab_bytes;
  const int bytes = min(count * slab_bytes, product.layout.strip_bytes - static_cast<int>(from));
#if SWITCHGLU_HOPPER
  if (ptx::elect_one()) {
    ptx::barrier_arrive_expecting(stage.barrier, kStrips * bytes);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_bulk(to + i * pitch, strips[i] + from, bytes, stage.barrier);
    }
  }
#else
#pragma unroll 1
  for (int at = threadIdx.x % kWarpSize * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_16(to + i * pitch + at, strips[i] + from + at);
    }
  }
  ptx::barrier_expect_copies(stage.barrier);
  __syncwarp();
  if (threadIdx.x % kWarpSize == 0) ptx::barrier_arrive(stage.barrier);
#endif
}

template <class X>
__device__ const X* row_of(const Input& x, int pair) {
  const int row = static_cast<unsigned>(pair) / x.pairs_per_row;
  return static_cast<const X*>(x.data) + std::int64_t{row} * x.pitch;
}

/// Fetches this thread's 16-byte pieces of the input, and arrives. `for_each_piece(copy)` calls
/// `copy(to, row, column)` for each. Zeros follow a row's end.
template <class X, class ForEachPiece>
__device__ void fetch_pieces(const Stage& stage, const Input& x,
                             const ForEachPiece& for_each_piece) {
  if (x.vectorized) {
    for_each_piece([&](std::uint32_t to, const X* row, int column) {
      ptx::copy_16(to, row + column, column < x.pitch);
    });
    ptx::barrier_arrive_after_copies(stage.barrier);
  } else {
    for_each_piece([&](std::uint32_t to, const X* row, int column) {
#pragma unroll 1
      for (int i = 0; i < static_cast<int>(16 / sizeof(X)); ++i) {
        ptx::shared<X>(to)[i] = column + i < x.pitch ? row[column + i] : X{};
      }
    });
    ptx::barrier_arrive(stage.barrier);
  }
}

/// The pieces of one row for `count` slabs from `first` on, shared among `kLanes` neighbouring
/// lanes.
template <class V, int kLanes, class Copy>
__device__ void for_each_piece(std::uint32_t to, const typename V::X* row, int first, int count,
                               const Copy& copy) {
  constexpr int kPieceColumns = 16 / sizeof(typename V::X);
  constexpr int kSlabPieces = V::kSlabColumns / kPieceColumns;
  constexpr int kAtOnce = std::max(kSlabPieces / kLanes, 1);
#pragma unroll 1
  for (int piece = threadIdx.x % kLanes; piece < count * kSlabPieces; piece += kAtOnce * kLanes) {
#pragma unroll
    for (int i = 0; i < kAtOnce * kLanes; i += kLanes) {
      copy(to + 16 * (piece + i), row, (first * kSlabPieces + piece + i) * kPieceColumns);
    }
  }
}

}  // namespace switchglu::cuda
