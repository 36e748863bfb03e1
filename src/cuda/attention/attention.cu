// The launches of attention, and its small kernels. Short tiles go to short_tiles.cuh and the
// others to flash_wgmma.cu, where those kernels take the type and the head. flash.cuh takes all the
// rest.

#include <array>
#include <bit>

#include "cuda/attention/flash.cuh"
#include "cuda/attention/short_tiles.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {

namespace {

constexpr int kRopeHeads = 8;  // in a block
constexpr int kMaxSplits = 32;

struct RopeParams {
  RopeAppend append;
  int first_token;
};

/// Returns the lanes that own a head. Few lanes repeat less of the work that a head has only once.
constexpr int rope_lanes(int head_dim) { return head_dim <= kRopeDims.front() ? 8 : kWarpSize; }

/// A block owns some heads of one token.
template <class X, int kMaxDim>
__global__ void __launch_bounds__(kRopeHeads* rope_lanes(kMaxDim))
    rope_kernel(const __grid_constant__ RopeParams params) {
  ptx::pdl_trigger();
  using Group = CooperativeLanes<rope_lanes(kMaxDim)>;
  const int head = blockIdx.y * kRopeHeads + threadIdx.x / Group::kSize;
  if (head >= params.append.all_heads()) return;
  const RopeHead<Group, X, false, kMaxDim> rope(params.append, params.first_token + blockIdx.x,
                                                head);
  ptx::pdl_wait();
  rope.run();
}

constexpr int kMergeThreads = 128;

/// A block merges the splits of some columns of one head of one token. Neighbouring lanes, of which
/// there are a power of two, each load one split of the same four columns.
template <class X>
__global__ void __launch_bounds__(kMergeThreads)
    merge_kernel(const __grid_constant__ AttentionParams params) {
  static_assert(kMaxSplits <= kWarpSize);
  const Attention& attention = params.attention;
  const Heads& heads = attention.cache.heads;
  ptx::pdl_trigger();
  const int token = params.first_tile + blockIdx.y;
  int count = params.splits;
  if (params.tile_keys != 0) {
    const int position = attention.selection.packed_position(attention.tiles[token].position);
    count = KeySplits(attention, position, position, params.tile_keys, count).count();
  }
  const int shift = 32 - __clz(params.splits - 1);
  const int split = threadIdx.x & ((1 << shift) - 1);
  const int column = 4 * ((blockIdx.z * kMergeThreads + threadIdx.x) >> shift);
  const int head = blockIdx.x;
  const int number = (blockIdx.y * heads.num_heads + head) * params.splits + split;
  const float* from = params.partials + number * partial_floats(heads.head_dim);
  ptx::pdl_wait();

  Partial own;
  if (split < count && column < heads.head_dim) own = Partial::load(from, heads.head_dim, column);
  Partial all{{}, own.top};
  const auto other = [](float value, int lane) {
    return __shfl_xor_sync(ptx::kFullMask, value, lane);
  };
#pragma unroll 1
  for (int lane = 1; lane < params.splits; lane *= 2)
    all.top = fmaxf(all.top, other(all.top, lane));
  all.add_lower(own);
#pragma unroll 1
  for (int lane = 1; lane < params.splits; lane *= 2) {
    for (float* sum : {&all.sums.x, &all.sums.y, &all.sums.z, &all.sums.w, &all.total})
      *sum += other(*sum, lane);
  }
  if (split == 0 && column < heads.head_dim) all.finish<X>(attention, token, head, column);
}

using enum AttentionKind;

constexpr std::array kHeadDims{64, 128, 256, kMaxHeadDim};

/// Returns the kernel of the least size that holds the head.
template <class X, AttentionKind kKind, std::size_t kIndex = 0>
AttentionKernel kernel_of_type(int head_dim) {
  constexpr int kHeadDim = kHeadDims[kIndex];
  if constexpr (kHeadDim < kMaxHeadDim) {
    if (head_dim > kHeadDim) return kernel_of_type<X, kKind, kIndex + 1>(head_dim);
  }
  using Shape = AttentionShape<X, kHeadDim, kKind>;
  return {attention_kernel<X, kHeadDim, kKind>, Shape::kRows, Shape::kKeys, Shape::kThreads,
          Shape::kSharedBytes};
}

template <AttentionKind kKind>
AttentionKernel kernel_for(DType dtype, int head_dim) {
  return visit_float(dtype, [&]<class X>(X) { return kernel_of_type<X, kKind>(head_dim); });
}

AttentionKernel prefill_kernel_for(DType dtype, int head_dim, const Gpu& gpu) {
  if constexpr (kBuiltWithWgmma) {
    if (gpu.has_wgmma && dtype != DType::kFloat32 && head_dim <= kMaxWgmmaHeadDim)
      return wgmma_attention_kernel(dtype, head_dim);
  }
  return kernel_for<kPrefill>(dtype, head_dim);
}

KernelFn<AttentionParams> merge_kernel_for(DType dtype) {
  return visit_float(dtype, []<class X>(X) { return merge_kernel<X>; });
}

KernelFn<RopeParams> rope_kernel_for(DType dtype, int head_dim) {
  return visit_max_dim(head_dim, [&]<int kMaxDim>(std::integral_constant<int, kMaxDim>) {
    return visit_float(dtype, []<class X>(X) { return rope_kernel<X, kMaxDim>; });
  });
}

template <int kHeadDim>
KernelFn<ShortTilesParams> short_tiles_kernel_for(DType dtype) {
  return dtype == DType::kBFloat16 ? short_tiles_kernel<BFloat16, kHeadDim>
                                   : short_tiles_kernel<Float16, kHeadDim>;
}

/// Bounds the decoding tokens times their splits, at enough blocks to fill the GPU. It cannot
/// depend on their positions, which a CUDA graph does not know.
int max_partials(const Attention& attention, const Gpu& gpu) {
  return 3 * gpu.sm_count / attention.cache.heads.num_kv_heads;
}

/// One call's launches.
class AttentionLaunches {
 public:
  AttentionLaunches(const Attention& op, const OpContext& context, const Gpu& gpu)
      : op_(op), context_(context), gpu_(gpu) {}

  void run() const {
    const bool fuses = op_.append != nullptr && op_.short_tiles.count > 0 && !is_indexed_ &&
                       !context_.batch_invariant && dtype_ != DType::kFloat32 &&
                       heads_.head_dim <= ShortTilesShape::kMaxHeadDim;
    if (op_.append != nullptr) rope(fuses ? op_.short_tiles.tokens : 0);
    const int decode_tokens = context_.batch_invariant ? 0 : op_.decode_tokens;
    if (fuses) {
      short_tiles();
    } else if (decode_tokens > 0) {
      decode();
    }
    const int done = fuses ? op_.short_tiles.count : decode_tokens;
    if (done < op_.tile_count) prefill(done);
  }

 private:
  void rope(int first_token) const {
    const int tokens = op_.append->count - first_token;
    if (tokens == 0) return;
    launcher_(rope_kernel_for(dtype_, heads_.head_dim),
              {{tokens, ceil_div(op_.append->all_heads(), kRopeHeads)},
               {kRopeHeads * rope_lanes(heads_.head_dim)}},
              {*op_.append, first_token});
  }

  /// Tiles with more tokens would take most of the splits from decoding tokens in a long context.
  void short_tiles() const {
    const ShortTiles& all = op_.short_tiles;
    const int apart = all.see_long_context ? op_.decode_tokens : 0;
    if (apart > 0) short_tiles(0, {apart, apart, 1, true});
    if (apart == all.count) return;
    short_tiles(apart,
                {all.count - apart, all.tokens - apart, all.max_tokens, all.see_long_context});
  }

  void short_tiles(int first_tile, const ShortTiles& tiles) const {
    using Shape = ShortTilesShape;
    const int row_blocks = ceil_div(tiles.max_tokens * heads_.group(), kWarpRows);
    const int blocks = tiles.count * heads_.num_kv_heads * row_blocks;
    // A window may start anywhere in a tile of keys.
    const int window = op_.window + Shape::kKeys - 1;
    const int keys = tiles.see_long_context ? window : std::min(window, ShortTiles::kShortContext);
    const int passes = ceil_div(keys, Shape::kWarps * Shape::kKeys);
    int splits = std::clamp(gpu_.sm_count / blocks, 1, std::min(passes, kMaxSplits));
    // Only a long context repays the merge kernel with more splits than a cluster has.
    const bool has_clusters = gpu_.has_wgmma;  // Later cards have them too, but were not timed.
    const bool is_clustered = has_clusters && (keys <= ShortTiles::kShortContext || splits == 1);
    if (is_clustered)
      splits = std::min<int>(std::bit_floor<unsigned>(splits), Shape::kMaxClusterBlocks);
    // A second stage leaves no room for a second block on an SM.
    const int head_dim = heads_.head_dim <= 64 ? 64 : Shape::kMaxHeadDim;
    const bool is_deep = passes > 2 * splits && blocks <= gpu_.sm_count &&
                         !(is_clustered && splits > 2) &&
                         Shape::shared_bytes(head_dim, Shape::kMaxStages) < gpu_.shared_bytes;
    const ShortTilesParams params{{.attention = op_,
                                   .first_tile = first_tile,
                                   .splits = splits,
                                   .partials = is_clustered ? nullptr : partials_},
                                  *op_.append,
                                  Divisor(heads_.group()),
                                  Divisor(splits),
                                  is_deep ? Shape::kMaxStages : 1};
    launcher_((head_dim == 64 ? short_tiles_kernel_for<64>
                              : short_tiles_kernel_for<Shape::kMaxHeadDim>)(dtype_),
              {{row_blocks * splits, heads_.num_kv_heads, tiles.count},
               {Shape::kThreads},
               Shape::shared_bytes(head_dim, params.stages),
               is_clustered ? splits : 1},
              params);
    if (!is_clustered) merge(params.splits, tiles.tokens);
  }

  void decode() const {
    const AttentionParams params{
        .attention = op_,
        .splits = std::clamp(max_partials(op_, gpu_) / op_.decode_tokens, 1, kMaxSplits),
        .tile_keys = decoding_.keys,
        .partials = partials_};
    launch(decoding_, token_blocks_ * params.splits, op_.decode_tokens, params);
    merge(params, op_.decode_tokens);
  }

  void merge(const AttentionParams& params, int tokens) const {
    if (params.splits == 1) return;
    const auto threads =
        static_cast<int>(heads_.head_dim / 4 * std::bit_ceil<unsigned>(params.splits));
    launcher_(merge_kernel_for(dtype_),
              {{heads_.num_heads, tokens, ceil_div(threads, kMergeThreads)}, {kMergeThreads}},
              params);
  }

  void prefill(int first_tile) const {
    const AttentionKernel dense = is_indexed_ ? kernel_for<kPrefill>(dtype_, heads_.head_dim)
                                              : prefill_kernel_for(dtype_, heads_.head_dim, gpu_);
    const int tiles = op_.tile_count - first_tile;
    const int tokens = op_.decode_tokens == op_.tile_count ? 1 : kPageTokens;
    // Under batch invariance, a token's kernel must not depend on the rest of its tile.
    const bool has_dense_tiles = !is_indexed_ || !context_.batch_invariant;
    const AttentionParams params{.attention = op_,
                                 .first_tile = first_tile,
                                 .tile_tokens = tokens,
                                 .leaves_dense_tiles = has_dense_tiles};
    if (has_dense_tiles)
      launch(dense, ceil_div(tokens * heads_.group(), dense.rows), tiles, params);
    if (is_indexed_) launch(decoding_, token_blocks_ * tokens, tiles, params);
  }

  void launch(const AttentionKernel& kernel, int blocks, int tiles,
              const AttentionParams& params) const {
    launcher_(kernel.kernel,
              {{blocks, heads_.num_kv_heads, tiles}, {kernel.threads}, kernel.shared_bytes},
              params);
  }

  const Attention& op_;
  const OpContext& context_;
  const Gpu& gpu_;
  const Launcher launcher_{gpu_, context_.stream};
  const Heads& heads_ = op_.cache.heads;
  const DType dtype_ = op_.cache.dtype;
  const bool is_indexed_ = op_.selection.places != nullptr;
  const AttentionKernel decoding_ =
      (is_indexed_ ? kernel_for<kGather> : kernel_for<kDecode>)(dtype_, heads_.head_dim);
  const int token_blocks_ = ceil_div(heads_.group(), decoding_.rows);
  float* const partials_ = static_cast<float*>(context_.workspace);
};

}  // namespace

std::size_t workspace_of(const Attention& op, const Gpu& gpu) {
  const Heads& heads = op.cache.heads;
  // Short tiles that are split have at most a block on each SM.
  const int rows = std::max(max_partials(op, gpu) * heads.num_heads, gpu.sm_count * kWarpRows);
  return sizeof(float) * rows * partial_floats(heads.head_dim);
}

void launch(const Attention& op, const OpContext& context, const Gpu& gpu) {
  AttentionLaunches(op, context, gpu).run();
}

void prepare_attention(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    for (const int size : kHeadDims) {
      for (const auto kernel : {kernel_for<kPrefill>, kernel_for<kDecode>, kernel_for<kGather>})
        prepare(kernel(dtype, size).kernel, gpu);
      prepare(prefill_kernel_for(dtype, size, gpu).kernel, gpu);
      prepare(rope_kernel_for(dtype, size), gpu);
    }
    prepare(short_tiles_kernel_for<64>(dtype), gpu);
    prepare(short_tiles_kernel_for<ShortTilesShape::kMaxHeadDim>(dtype), gpu);
    prepare(merge_kernel_for(dtype), gpu);
  }
}

}  // namespace switchglu::cuda
