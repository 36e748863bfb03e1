#pragma once

// What the warps of a chain's block share: their memory, their barriers and their part of the work.

#include "cuda/chain/params.h"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda::chain {

using X = BFloat16;
using Shape = ChainShape;

/// The size of an item's sums for one token.
inline constexpr int kSumsBytes = kTileN * sizeof(float);

/// A block's share of one GEMV.
struct alignas(16) BlockWork {
  int rank;   ///< in its group
  int group;  ///< which is the experts' token, or the stream in `kReduce`
  int tasks;
  int rounds;  ///< each of which is one stage of items

  __device__ static BlockWork of(const ChainGemv& gemv) {
    int block = blockIdx.x - gemv.first_block;
    if (block < 0) block += gridDim.x;
    const int rank = gemv.groups.quotient(block);
    const int blocks = gemv.group_blocks.value;
    const int tasks =
        rank < blocks ? gemv.group_blocks.quotient(gemv.tasks - rank + blocks - 1) : 0;
    return {rank, gemv.groups.remainder(block), tasks,
            gemv.stage_items.quotient(tasks * gemv.task_items.value + gemv.stage_items.value - 1)};
  }

  struct Task {
    int n_tile;
    int variant;  ///< among the N-tile's: which of the token's experts, or the router's part
  };
  __device__ Task task(const ChainGemv& gemv, int index) const {
    const int number = rank + index * gemv.group_blocks.value;
    return {gemv.n_tile_tasks.quotient(number), gemv.n_tile_tasks.remainder(number)};
  }
};

/// What the producer tells a consumer warp of its item in a stage. All addresses are in shared
/// memory.
struct alignas(16) ItemDescriptor {
  std::uint32_t weights;
  std::uint32_t sums;            ///< of the first token
  std::uint32_t x_chunk;         ///< the first that it meets
  std::uint16_t factor_address;  ///< of what the sums are multiplied by
  std::uint16_t k_tiles;         ///< 0 for no item
};

/// All that the consumers need to know of a GEMV.
struct alignas(16) ConsumerWork {
  const uint4* x;  ///< in the exchange
  int x_chunks;
  int config;
  int rounds;
  int tokens, x_stride, sums_stride;
  KTileLayout k_tile;
};

/// A consumer warp's place in the chain.
struct alignas(8) ConsumerState {
  int gemv;
  unsigned round;
};

/// Reads `threadIdx.x` anew. Whatever a thread keeps across a call goes to local memory, and takes
/// a trip to the L2 cache to come back.
__device__ inline int fresh_thread_index() {
  int index;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(index));
  return index;
}

/// An mbarrier between the block's roles. Named barriers would be a little quicker, but
/// compute-sanitizer does not follow them across the calls of the main loops.
struct Signal {
  std::uint64_t barrier;

  __device__ void init(int threads) { ptx::mbarrier_init(ptx::shared_address(&barrier), threads); }
  __device__ void arrive() { ptx::mbarrier_arrive(ptx::shared_address(&barrier)); }
  __device__ void wait(int phase = 0) {
    ptx::mbarrier_wait(ptx::shared_address(&barrier), phase & 1);
  }
  __device__ void arrive_and_wait(int phase = 0) {
    arrive();
    wait(phase);
  }
};

/// The pipeline's stages each have an item for every consumer warp. Each warpgroup has a full
/// barrier of its own, so that it starts as soon as its weights are there.
struct PipelineStage {
  std::uint64_t full[Shape::kWarpgroups];
  Signal empty;
  ItemDescriptor items[Shape::kConsumerWarps];

  __device__ void init() {
    for (std::uint64_t& each : full)
      ptx::mbarrier_init(ptx::shared_address(&each), kWarpgroupWarps);
    empty.init(Shape::kConsumerThreads);
  }
};

/// Shared memory runs no constructors, which the unions hold back.
struct Storage {
  __device__ Storage() {}

  PipelineStage stages[Shape::kStages];
  /// The consumers have copied a GEMV's x, and the epilogue has read the last GEMV's sums.
  Signal has_input;
  /// The consumers have written their sums, and the epilogue the `input_scales`.
  Signal has_sums;
  Signal has_logits, has_ids;
  BlockWork work[ChainParams::kMaxGemvs];
  union {
    ConsumerWork consumer_work[ChainParams::kMaxGemvs];  ///< in their order of running
  };
  ConsumerState consumers[Shape::kConsumerWarps];
  float input_scales[GemvChain::kMaxTokens];  ///< the factors that each token's x lacks
  float stream_scales[ChainStreams::kCount];  ///< the same for each stream of a hyper-connection
  float injections[ChainStreams::kCount];
  float one;
  // These are of the block's token.
  union {
    TopK top_k;
  };
  std::int32_t ids[kMaxTopK + 1];  ///< The last is 0, for the dense GEMVs.
  float scores[kMaxTopK];
  float down_factors[kMaxTopK];  ///< a score times any global scale
  alignas(16) float logits[Shape::kMaxExperts + kTileN];
  // With a cache of experts, `ids` are its slots.
  std::int16_t slot_of_expert[Shape::kMaxExperts];
  std::int16_t missed[kMaxTopK];  ///< each rank's expert if the CPU computes it, or `kNoId`
  int misses;
};
static_assert(sizeof(Storage) + Shape::kChunkBytes <= Shape::kStaticBytes,
              "`Polling` has a word too");

__shared__ Storage storage;
extern __shared__ __align__(128) std::byte dynamic_storage[];

/// Returns an address in the dynamic shared memory, which starts with x.
__device__ inline std::uint32_t dynamic_address(int offset = 0) {
  return ptx::shared_address(dynamic_storage) + offset;
}

/// Returns the parity of a round's phase, where the rounds of all GEMVs are numbered through.
__device__ inline int parity_of(unsigned round) { return round / Shape::kStages % 2; }
__device__ inline PipelineStage& stage_of(unsigned round) {
  return storage.stages[round % Shape::kStages];
}

}  // namespace switchglu::cuda::chain
