// The launches of attention. flash.cuh and flash_wgmma.cu have the kernels.

#include <array>

#include "cuda/attention/flash.cuh"
#include "cuda/operators.h"

namespace switchglu::cuda {

namespace {

/// A warp merges the splits of some columns of one head of one decoding token.
template <class X>
__global__ void __launch_bounds__(kWarpSize)
    merge_kernel(const __grid_constant__ AttentionParams params) {
  const Attention& attention = params.attention;
  const Heads& heads = attention.cache.heads;
  ptx::pdl_trigger();
  const QueryTile tile = attention.tiles[blockIdx.y];
  const int position = attention.selection.packed_position(tile.position);
  const int count =
      KeySplits(attention, position, position, params.tile_keys, params.splits).count();
  const int head = blockIdx.x;
  const int stride = partial_floats(heads.head_dim);
  const float* first =
      params.partials + (blockIdx.y * heads.num_heads + head) * params.splits * stride;
  const int column = 4 * (blockIdx.z * kWarpSize + threadIdx.x);
  ptx::pdl_wait();
  if (column >= heads.head_dim) return;
  Partial::merge<8>(first, stride, count, heads.head_dim, column)
      .template finish<X>(attention, tile.first, head, column);
}

using enum AttentionKind;

constexpr int kMaxSplits = 32;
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

/// Bounds the decoding tokens times their splits, at enough blocks to fill the GPU. It cannot
/// depend on their positions, which a CUDA graph does not know.
int max_partials(const Attention& attention, const Gpu& gpu) {
  return 3 * gpu.sm_count / attention.cache.heads.num_kv_heads;
}

}  // namespace

std::size_t workspace_of(const Attention& op, const Gpu& gpu) {
  const Heads& heads = op.cache.heads;
  return sizeof(float) * max_partials(op, gpu) * heads.num_heads * partial_floats(heads.head_dim);
}

void launch(const Attention& op, const OpContext& context, const Gpu& gpu) {
  const Launcher launcher{gpu, context.stream};
  const Heads& heads = op.cache.heads;
  const bool is_indexed = op.selection.places != nullptr;
  const AttentionKernel decode =
      (is_indexed ? kernel_for<kGather> : kernel_for<kDecode>)(op.cache.dtype, heads.head_dim);
  const AttentionKernel prefill = is_indexed
                                      ? kernel_for<kPrefill>(op.cache.dtype, heads.head_dim)
                                      : prefill_kernel_for(op.cache.dtype, heads.head_dim, gpu);
  const auto launch = [&](const AttentionKernel& kernel, int blocks, int tiles,
                          const AttentionParams& params) {
    launcher(kernel.kernel,
             {{blocks, heads.num_kv_heads, tiles}, {kernel.threads}, kernel.shared_bytes}, params);
  };
  const int token_blocks = ceil_div(heads.group(), decode.rows);
  const int decode_tokens = context.batch_invariant ? 0 : op.decode_tokens;
  if (decode_tokens > 0) {
    const int splits = std::clamp(max_partials(op, gpu) / decode_tokens, 1, kMaxSplits);
    const AttentionParams params{.attention = op,
                                 .splits = splits,
                                 .tile_keys = decode.keys,
                                 .partials = static_cast<float*>(context.workspace)};
    launch(decode, token_blocks * splits, decode_tokens, params);
    if (splits > 1) {
      launcher(
          merge_kernel_for(op.cache.dtype),
          {{heads.num_heads, decode_tokens, ceil_div(heads.head_dim, 4 * kWarpSize)}, {kWarpSize}},
          params);
    }
  }
  const int tiles = op.tile_count - decode_tokens;
  if (tiles == 0) return;
  const int tokens = op.decode_tokens == op.tile_count ? 1 : kPageTokens;
  // Under batch invariance, a token's kernel must not depend on the rest of its tile.
  const bool has_dense_tiles = !is_indexed || !context.batch_invariant;
  const AttentionParams params{.attention = op,
                               .first_tile = decode_tokens,
                               .tile_tokens = tokens,
                               .leaves_dense_tiles = has_dense_tiles};
  if (has_dense_tiles)
    launch(prefill, ceil_div(tokens * heads.group(), prefill.rows), tiles, params);
  if (is_indexed) launch(decode, token_blocks * tokens, tiles, params);
}

void prepare_attention(const Gpu& gpu) {
  for (const DType dtype : kFloatTypes) {
    for (const int size : kHeadDims) {
      for (const auto kernel : {kernel_for<kPrefill>, kernel_for<kDecode>, kernel_for<kGather>})
        prepare(kernel(dtype, size).kernel, gpu);
      prepare(prefill_kernel_for(dtype, size, gpu).kernel, gpu);
    }
    prepare(merge_kernel_for(dtype), gpu);
  }
}

}  // namespace switchglu::cuda
