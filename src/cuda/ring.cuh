#pragma once

// How slabs and tokens reach shared memory: a ring of stages, each with a barrier that completes
// when its copies have landed. A *team* of one or more warps fills a ring. It may read the stages
// itself, or leave that to other warps, which then release each stage.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "cuda/layout.h"
#include "cuda/product.h"
#include "cuda/warp.cuh"

namespace switchglu::cuda {

/// Addresses in shared memory.
struct Stage {
  std::uint32_t data;
  std::uint32_t barrier;
};

class Ring {
 public:
  struct Barriers {
    std::uint64_t full[kMaxStages];
    std::uint64_t released[kMaxStages];
  };

  /// Each of its users has a copy, and with it a turn of its own.
  __device__ Ring(void* memory, Barriers& barriers, int stages, int stage_bytes)
      : first_{ptx::uniform(ptx::shared_address(memory)),
               ptx::uniform(ptx::shared_address(barriers.full))},
        stages_(stages),
        stage_bytes_(stage_bytes) {}

  /// Its users all call this, `rank` being a thread's number among them, and then synchronise.
  /// There are no `releases` where the team reads the stages itself.
  __device__ void init(int rank, int arrivals, int releases = 0) const {
    if (rank >= stages_) return;
    ptx::barrier_init(stage(rank).barrier, arrivals);
    if (releases > 0) ptx::barrier_init(release_barrier(stage(rank)), releases);
  }

  __device__ Stage stage(int index) const {
    return {first_.data + index * stage_bytes_, first_.barrier + 8 * index};
  }

  /// Of the next stage in turn.
  __device__ int index() const { return index_; }

  /// Waits until the next stage in turn is full.
  __device__ Stage next() {
    ptx::barrier_wait(stage(index_).barrier, parity_);
    return advance();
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
    return stage.barrier + offsetof(Barriers, released);
  }

  __device__ Stage advance() {
    const Stage current = stage(index_);
    if (++index_ == stages_) {
      index_ = 0;
      parity_ ^= 1;
    }
    return current;
  }

  Stage first_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  int parity_ = 0;
};

/// A warp that helps to fill a stage arrives once in `fetch_strips`, and each lane after its
/// tokens.
inline constexpr int kFetchArrivals = 1 + kWarpSize;

/// A warp fetches `bytes` of each strip, starting at `from`, to `offset + i * pitch` in the stage.
/// Hopper's copy engine needs one instruction for each; before it, lanes copy 16 bytes at a time.
template <int kStrips>
__device__ void fetch_strips(const Stage& stage, int offset, int pitch,
                             const std::byte* const (&strips)[kStrips], unsigned from, int bytes,
                             [[maybe_unused]] bool is_shared) {
  const std::uint32_t to = stage.data + offset;
#if SWITCHGLU_HOPPER
  if (ptx::elect_one()) {
    ptx::barrier_arrive_expecting(stage.barrier, kStrips * bytes);
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_bulk(to + i * pitch, strips[i] + from, bytes, stage.barrier, is_shared);
    }
  }
#else
#pragma unroll 1
  for (int at = lane_index() * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
    for (int i = 0; i < kStrips; ++i) {
      ptx::copy_16(to + i * pitch + at, strips[i] + from + at);
    }
  }
  ptx::barrier_expect_copies(stage.barrier);
  __syncwarp();
  if (lane_index() == 0) ptx::barrier_arrive(stage.barrier);
#endif
}

}  // namespace switchglu::cuda
