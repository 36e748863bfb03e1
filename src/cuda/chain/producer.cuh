#pragma once

// A chain's producer warp, which loads all the weights.

#include "cuda/chain/block.cuh"
#include "cuda/chain/exchange.cuh"

namespace switchglu::cuda::chain {

/// Lane w describes the items of consumer warp w. The items of one N-tile lie side by side, so one
/// TMA copy brings those that a warpgroup has.
class Producer {
 public:
  __device__ explicit Producer(const ChainParams& chain) : chain_(chain) {}

  __device__ __forceinline__ void run() {
#pragma unroll 1
    for (int position = 0; position < chain_.gemv_count; ++position) {
      const int i = chain_.order[position];
      const ChainGemv& gemv = chain_.gemvs[i];
      const BlockWork work = storage.work[i];
      Load load = plan(gemv, work, 0);
      if (i == ChainGemv::kGateUp) {
        ptx::pdl_wait();
        reset_next_buffer();
        if (chain_.prefetches_inputs) prefetch_input_projections();
        storage.has_ids.wait();
      }
#pragma unroll 1
      for (int round = 0; round < work.rounds; load = plan(gemv, work, ++round)) start(gemv, load);
    }
  }

 private:
  /// A lane's part of a round.
  struct Load {
    ItemDescriptor item;
    std::byte* from;  ///< in the first expert
    int bytes;        ///< 0 where an earlier lane's copy has the item
    int rank;         ///< which of the token's experts
  };

  __device__ __forceinline__ Load plan(const ChainGemv& gemv, const BlockWork& work,
                                       int round) const {
    const Layout& layout = gemv.layout;
    const bool is_down = gemv.role == ChainGemv::kDown;
    const int index = round * gemv.stage_items.value + lane_;
    const int task = gemv.task_items.quotient(index);
    const int within = gemv.task_items.remainder(index);
    const int part = gemv.splits.quotient(within);  // gate or up, down's expert, or a stream
    const int split = gemv.splits.remainder(within);
    const bool exists = lane_ < gemv.stage_items.value && task < work.tasks;
    const auto [n_tile, variant] = work.task(gemv, task);
    const int task_start = gemv.role == ChainGemv::kRouter ? variant * gemv.task_k_tiles : 0;
    const int first_k_tile = task_start + split * gemv.item_k_tiles;
    const int k_tiles_left = task_start + gemv.task_k_tiles - first_k_tile;

    const int place = lane_ % kWarpgroupWarps;
    const int items_left = min(gemv.stage_items.value - lane_, kWarpgroupWarps - place);
    const int start = (work.group * gemv.group_k_tiles + first_k_tile) * layout.k_tile.bytes;
    const int bytes = min(min(items_left * gemv.item_k_tiles, k_tiles_left) * layout.k_tile.bytes,
                          layout.n_tile_bytes - start);
    const int first_sums = task * gemv.task_tokens.value * gemv.task_items.value + within;
    const ItemDescriptor item{
        dynamic_address(chain_.stages_start + round_ % Shape::kStages * chain_.stage_bytes +
                        lane_ * gemv.item_k_tiles * layout.k_tile.bytes),
        dynamic_address(chain_.sums_start + first_sums * kSumsBytes),
        static_cast<std::uint32_t>((is_down ? part * gemv.x_stride : 0) +
                                   first_k_tile * tile_k(layout.k_tile.bits) * sizeof(X)) /
            Shape::kChunkBytes,
        static_cast<std::uint16_t>(
            ptx::shared_address(is_down ? &storage.down_factors[part] : &storage.one)),
        static_cast<std::uint16_t>(exists ? min(gemv.item_k_tiles, k_tiles_left) : 0)};
    const bool is_gate_up = gemv.role == ChainGemv::kGateUp;
    return {item,
            gemv.weights[is_gate_up ? part : 0].tiles +
                layout.n_tile_start(n_tile + part * gemv.part_n_tiles) + start,
            exists && (place == 0 || split == 0) ? bytes : 0,
            is_down ? part : (is_gate_up ? variant : kMaxTopK)};
  }

  __device__ __forceinline__ void start(const ChainGemv& gemv, const Load& load) {
    [[maybe_unused]] const std::byte* from =
        gemv.weights[0].of_expert(load.from, storage.ids[load.rank]);
    PipelineStage& stage = stage_of(round_);
    stage.empty.wait(parity_of(round_) ^ 1);
    if (lane_ < Shape::kConsumerWarps) {
      const std::uint32_t full = ptx::shared_address(&stage.full[lane_ / kWarpgroupWarps]);
      stage.items[lane_] = load.item;
      ptx::mbarrier_arrive_expect_tx(full, load.bytes);
#if SWITCHGLU_HOPPER
      if (load.bytes > 0) ptx::tma_load(load.item.weights, from, load.bytes, full, false);
#endif
    }
    __syncwarp();
    ++round_;
  }

  __device__ void reset_next_buffer() const {
#pragma unroll 1
    for (int at = blockIdx.x * kWarpSize + lane_; at < chain_.buffer_chunks;
         at += gridDim.x * kWarpSize)
      MarkPending{chain_.next_buffer}(at);
  }

  __device__ __forceinline__ void prefetch_input_projections() const {
#pragma unroll 1
    for (int i = ChainGemv::kInput; i < chain_.inputs_end; ++i) {
      const ChainGemv& gemv = chain_.gemvs[i];
      const BlockWork work = storage.work[i];
#pragma unroll 1
      for (int task = 0; task < work.tasks; ++task) {
        ptx::prefetch_l2(
            gemv.weights[0].tiles + gemv.layout.n_tile_start(work.task(gemv, task).n_tile),
            gemv.layout.n_tile_bytes);
      }
    }
  }

  const ChainParams& chain_;
  const int lane_ = lane_index();
  unsigned round_ = 0;
};

}  // namespace switchglu::cuda::chain
