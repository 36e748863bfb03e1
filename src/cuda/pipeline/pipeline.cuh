#pragma once

// A multistage pipeline in shared memory, with a full and an empty mbarrier for each stage.
// Producer warps fill the stages in turn. They may consume a stage themselves, and then need no
// empty barriers, or leave it to consumer warps, which release it.

#include <cstddef>
#include <cstdint>

#include "cuda/params.h"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda {

/// The addresses of a stage's data and of its full barrier.
struct Stage {
  std::uint32_t data;
  std::uint32_t barrier;
};

class Pipeline {
 public:
  struct Barriers {
    std::uint64_t full[kMaxStages];
    std::uint64_t empty[kMaxStages];
  };

  /// Each thread has a copy, which tracks that thread's stage and phase.
  __device__ Pipeline(void* memory, Barriers& barriers, int stages, int stage_bytes)
      : first_{ptx::uniform(ptx::shared_address(memory)),
               ptx::uniform(ptx::shared_address(barriers.full))},
        stages_(stages),
        stage_bytes_(stage_bytes) {}

  /// The pipeline's threads all call this with their `rank` among them, and then synchronize. There
  /// are no `releases` where the producer is its own consumer.
  __device__ void init(int rank, int arrivals, int releases = 0) const {
    if (rank >= stages_) return;
    ptx::mbarrier_init(stage(rank).barrier, arrivals);
    if (releases > 0) ptx::mbarrier_init(empty_barrier(stage(rank)), releases);
  }

  __device__ Stage stage(int index) const {
    return {first_.data + index * stage_bytes_, first_.barrier + 8 * index};
  }

  /// Returns the number of the next stage.
  __device__ int index() const { return index_; }

  /// Waits until the next stage is full.
  __device__ Stage consumer_wait() {
    ptx::mbarrier_wait(stage(index_).barrier, phase_);
    return advance();
  }

  /// Each consumer thread calls this when it has finished with the stage.
  __device__ void consumer_release(const Stage& stage) const {
    ptx::mbarrier_arrive(empty_barrier(stage));
  }

  /// Waits until the next stage is empty.
  __device__ Stage producer_acquire() {
    ptx::mbarrier_wait(empty_barrier(stage(index_)), phase_ ^ 1);
    return advance();
  }

 private:
  __device__ static std::uint32_t empty_barrier(const Stage& stage) {
    return stage.barrier + offsetof(Barriers, empty);
  }

  __device__ Stage advance() {
    const Stage current = stage(index_);
    if (++index_ == stages_) {
      index_ = 0;
      phase_ ^= 1;
    }
    return current;
  }

  Stage first_;
  int stages_;
  int stage_bytes_;
  int index_ = 0;
  int phase_ = 0;
};

/// A producer warp arrives at a full barrier once in `load_weights`, and once for each lane after
/// its tokens.
inline constexpr int kProducerArrivals = 1 + kWarpSize;

/// A warp loads `bytes` of each N-tile, starting at `from`, to `offset + i * stride` in the stage.
/// Hopper needs one TMA copy for each. Before Hopper, the lanes use `cp.async`.
template <int kNTiles>
__device__ void load_weights(const Stage& stage, int offset, int stride,
                             const std::byte* const (&n_tiles)[kNTiles], unsigned from, int bytes,
                             [[maybe_unused]] bool is_reused) {
  const std::uint32_t to = stage.data + offset;
#if SWITCHGLU_HOPPER
  if (ptx::elect_one()) {
    ptx::mbarrier_arrive_expect_tx(stage.barrier, kNTiles * bytes);
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) {
      ptx::tma_load(to + i * stride, n_tiles[i] + from, bytes, stage.barrier, is_reused);
    }
  }
#else
#pragma unroll 1
  for (int at = lane_index() * 16; at < bytes; at += kWarpSize * 16) {
#pragma unroll
    for (int i = 0; i < kNTiles; ++i) {
      ptx::cp_async_16(to + i * stride + at, n_tiles[i] + from + at);
    }
  }
  ptx::cp_async_mbarrier_track(stage.barrier);
  __syncwarp();
  if (lane_index() == 0) ptx::mbarrier_arrive(stage.barrier);
#endif
}

}  // namespace switchglu::cuda
