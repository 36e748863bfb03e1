// FlashAttention-3's schedule for prefill on Hopper, over the paged KV cache.
//
// A block owns 128 rows that share a KV head, and walks their keys in tiles of two pages. Tiles
// start at the same positions in every batch, so a row's bits do not depend on the batch.
//
//     warps 8 to 11                 stages                  warps 0 to 3      warps 4 to 7
//   +--------------+   +----+----+----+----+----+---    +---------------+ +----------------+
//   | producers:   |-->| K0 | K1 | V0 | K2 | V1 | ... ->| rows 0 to 63  | | rows 64 to 127 |
//   | cp.async     |   +----+----+----+----+----+---    +---------------+ +----------------+
//   +--------------+
//
// The queries and the probabilities are WGMMA's A operand, in registers. The exponentials take as
// long as half of the WGMMAs, and are hidden twice over. A warpgroup issues the next tile's logits
// together with this tile's values, and takes the softmax of the first while the second still run.
// And the two warpgroups issue in turn, so that one's softmax meets the other's WGMMAs.

#include "cuda/attention/softmax.cuh"
#include "cuda/pipeline/pipeline.cuh"
#include "cuda/ptx/wgmma.cuh"

namespace switchglu::cuda {

namespace {

constexpr int kWarpgroupThreads = kWarpgroupWarps * kWarpSize;
constexpr int kConsumerThreads = 2 * kWarpgroupThreads;
constexpr int kThreads = kConsumerThreads + kWarpgroupThreads;
constexpr int kRows = kConsumerThreads / kWarpSize * kWarpRows;
constexpr int kKeys = 2 * kPageTokens;
constexpr int kStages = 6;

// A stage is [segment][key][128 bytes], in WGMMA's swizzle.
constexpr int kSegmentColumns = 64;
constexpr int kKeyBytes = 2 * kSegmentColumns;
constexpr int kSegmentBytes = kKeys * kKeyBytes;
constexpr int stage_bytes(int head_dim) { return head_dim / kSegmentColumns * kSegmentBytes; }

/// A block's rows, and the keys that they see.
struct Block {
  const Attention& attention;
  QueryTile tile;
  int kv_head = blockIdx.y;
  int first_row = blockIdx.x * kRows;
  int rows = tile.count * attention.cache.heads.group();
  int first_position = attention.position_of(tile, first_row);
  int last_position = attention.position_of(tile, min(first_row + kRows, rows) - 1);
  KeySplits key_tiles{attention, first_position, last_position, kKeys, 1};
};

/// The warpgroup that loads keys and values. Zeros stand for whatever the rows cannot see, since a
/// page that lies before the window or after the last position may hold anything.
template <class X, int kHeadDim>
class KvProducer {
  static constexpr int kChunks = kHeadDim / 8;
  static constexpr int kKeysAtOnce = kWarpgroupThreads / kChunks;

 public:
  __device__ KvProducer(const Block& block, Pipeline& pipeline)
      : block_(block), pipeline_(pipeline) {}

  __device__ __forceinline__ void run() {
    const int values = cache_.tile_elements();
    int number = block_.key_tiles.begin;
    Pages pages = pages_of(number);
    load(pages, number, 0);
#pragma unroll 1
    for (; number + 1 < block_.key_tiles.end; ++number) {
      const Pages next = pages_of(number + 1);
      load(next, number + 1, 0);
      load(pages, number, values);
      pages = next;
    }
    load(pages, number, values);
    ptx::cp_async_wait_all();
  }

 private:
  using Pages = std::array<const X*, kKeys / kPageTokens>;

  /// Returns where this thread's first chunks of a tile's keys lie.
  __device__ __forceinline__ Pages pages_of(int number) const {
    Pages pages;
#pragma unroll
    for (int i = 0; i < pages.size(); ++i) {
      const int position = min(max(number * kKeys + i * kPageTokens, first_), block_.last_position);
      const int page = block_.attention.pages[block_.tile.page_table + position / kPageTokens];
      pages[i] = cache_.keys<X>(page, block_.kv_head) + key_ * head_dim_ + 8 * chunk_;
    }
    return pages;
  }

  __device__ __forceinline__ void load(const Pages& pages, int number, int skipped) {
    const Stage stage = pipeline_.producer_acquire();
    const std::uint32_t to =
        stage.data + chunk_ / 8 * kSegmentBytes + key_ * kKeyBytes + (chunk_ ^ key_) % 8 * 16;
    const unsigned seen = 8 * chunk_ < head_dim_ ? block_.last_position + 1 - first_ : 0;
#pragma unroll
    for (int i = 0; i < kKeys; i += kKeysAtOnce) {
      ptx::cp_async_16(to + i * kKeyBytes,
                       pages[i / kPageTokens] + (skipped + i % kPageTokens * head_dim_),
                       static_cast<unsigned>(number * kKeys + key_ + i - first_) < seen);
    }
    ptx::cp_async_mbarrier_arrive(stage.barrier);
  }

  const Block& block_;
  Pipeline& pipeline_;
  const KvCache& cache_ = block_.attention.cache;
  const int head_dim_ = cache_.heads.head_dim;
  const int first_ = block_.attention.window_start(block_.first_position);
  const int chunk_ = threadIdx.x % kChunks;
  const int key_ = threadIdx.x % kWarpgroupThreads / kChunks;
};

/// One warp of the two warpgroups that compute.
template <class X, int kHeadDim>
class AttentionConsumer {
  using Softmax = OnlineSoftmax<X, kHeadDim>;

 public:
  __device__ AttentionConsumer(const Block& block, Pipeline& pipeline)
      : block_(block), pipeline_(pipeline) {}

  __device__ __forceinline__ void run() {
    softmax_.template read_queries<kHeadDim>(queries_, 0);
    int number = block_.key_tiles.begin;
    const Stage first = pipeline_.consumer_wait();
    multiply_keys(first);
    ptx::wgmma_wait<0>();
    exponentiate(first, number);
    round_probabilities();

    if (warpgroup_ == 1) pass_turn();
    Stage next = pipeline_.consumer_wait();
#pragma unroll 1
    while (++number < block_.key_tiles.end) {
      const Stage keys = next;
      const Stage values = pipeline_.consumer_wait();
      wait_for_turn();
      multiply_keys(keys);
      multiply_values(values);
      pass_turn();
      ptx::wgmma_wait<1>();
      exponentiate(keys, number);
      // This wait is a loop, which keeps ptxas from moving the next one ahead of the softmax.
      next = pipeline_.consumer_wait();
      finish_values(values);
      softmax_.rescale();
      round_probabilities();
    }
    if (warpgroup_ == 0) wait_for_turn();

    multiply_values(next);
    finish_values(next);
    write_rows();
  }

 private:
  // Barrier 0 is `__syncthreads`.
  __device__ void wait_for_turn() const { ptx::bar_sync(1 + warpgroup_, kConsumerThreads); }
  __device__ void pass_turn() const { ptx::bar_arrive(2 - warpgroup_, kConsumerThreads); }

  __device__ static uint4 fragment(const Packed2<X>* pairs) {
    return {pairs[0].bits, pairs[1].bits, pairs[2].bits, pairs[3].bits};
  }

  template <int kTiles>
  __device__ __forceinline__ static void fence(float (&values)[kTiles][4]) {
#pragma unroll
    for (int i = 0; i < 4 * kTiles; ++i) ptx::fence_operand(values[i / 4][i % 4]);
  }

  __device__ __forceinline__ void multiply_keys(const Stage& stage) {
    const std::uint64_t keys = ptx::swizzle_128b_descriptor(stage.data, 8 * kKeyBytes);
    ptx::wgmma_fence();
    ptx::wgmma_overwrite<X, kKeys>(logits_[0], fragment(queries_), keys);
#pragma unroll
    for (int column = 16; column < kHeadDim; column += 16) {
      const int bytes = column / kSegmentColumns * kSegmentBytes + column % kSegmentColumns * 2;
      ptx::wgmma<X, kKeys>(logits_[0], fragment(queries_ + column / 4), keys + bytes / 16);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void exponentiate(const Stage& keys, int number) {
    fence(logits_);
    pipeline_.consumer_release(keys);
    softmax_.exponentiate(logits_, number * kKeys);
    fence(logits_);
  }

  __device__ __forceinline__ void round_probabilities() {
#pragma unroll
    for (int key = 0; key < kKeys; key += 16)
      Softmax::round(probabilities_ + key / 4, logits_ + key / 8);
#pragma unroll
    for (Packed2<X>& pair : probabilities_) ptx::fence_operand(pair.bits);
    fence(softmax_.accumulators);
  }

  __device__ __forceinline__ void multiply_values(const Stage& stage) {
    const std::uint64_t values =
        ptx::swizzle_128b_descriptor(stage.data, 8 * kKeyBytes, kSegmentBytes);
    ptx::wgmma_fence();
#pragma unroll
    for (int key = 0; key < kKeys; key += 16) {
      ptx::wgmma_transposed<X, kHeadDim>(softmax_.accumulators[0],
                                         fragment(probabilities_ + key / 4),
                                         values + key * kKeyBytes / 16);
    }
    ptx::wgmma_commit();
  }

  __device__ __forceinline__ void finish_values(const Stage& values) {
    ptx::wgmma_wait<0>();
    fence(softmax_.accumulators);
    pipeline_.consumer_release(values);
  }

  __device__ __forceinline__ void write_rows() const {
    const Attention& attention = block_.attention;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const float total = softmax_.total(half);
      const int row = first_row_ + lane_index() / 4 + 8 * half;
      if (row >= block_.rows) continue;
      softmax_.write(half, total, block_.tile.first + row / attention.cache.heads.group(),
                     attention.head_of(block_.kv_head, row), 0);
    }
  }

  const Block& block_;
  Pipeline& pipeline_;
  const int warpgroup_ = warp_index() / kWarpgroupWarps;
  const int first_row_ = block_.first_row + warp_index() * kWarpRows;
  Softmax softmax_{block_.attention, block_.tile, block_.kv_head, first_row_};
  Packed2<X> queries_[kHeadDim / 4];
  float logits_[kKeys / 8][4] = {};
  Packed2<X> probabilities_[kKeys / 4];
};

template <class X, int kHeadDim>
__global__ void __launch_bounds__(kThreads, 1)
    attention_wgmma_kernel(const __grid_constant__ AttentionParams params) {
  __shared__ Pipeline::Barriers barriers;
  extern __shared__ __align__(1024) std::byte kv_stages[];
  ptx::pdl_trigger();
  // Later tiles see more keys, so they start first.
  const Block block{params.attention,
                    params.attention.tiles[params.first_tile + gridDim.z - 1 - blockIdx.z]};
  if (block.first_row >= block.rows) return;
  Pipeline pipeline(kv_stages, barriers, kStages, stage_bytes(kHeadDim));
  pipeline.init(threadIdx.x, kWarpgroupThreads, kConsumerThreads);
  __syncthreads();
  ptx::pdl_wait();

  if (warp_index() < kConsumerThreads / kWarpSize) {
    // The consumers take the registers that the producers give up: 2 x 232 + 40 = 3 x 168.
    ptx::setmaxnreg_inc<232>();
    AttentionConsumer<X, kHeadDim>(block, pipeline).run();
  } else {
    ptx::setmaxnreg_dec<40>();
    KvProducer<X, kHeadDim>(block, pipeline).run();
  }
}

template <class X, int kHeadDim>
constexpr AttentionKernel kKernel{attention_wgmma_kernel<X, kHeadDim>, kRows, kKeys, kThreads,
                                  kStages * stage_bytes(kHeadDim)};

template <class X>
AttentionKernel kernel_of_type(int head_dim) {
  return head_dim <= kSegmentColumns ? kKernel<X, kSegmentColumns> : kKernel<X, kMaxWgmmaHeadDim>;
}

}  // namespace

AttentionKernel wgmma_attention_kernel(DType dtype, int head_dim) {
  return (dtype == DType::kBFloat16 ? kernel_of_type<BFloat16> : kernel_of_type<Float16>)(head_dim);
}

}  // namespace switchglu::cuda
