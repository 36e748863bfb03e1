#pragma once

// What the host passes to the attention kernels.

#include "cuda/gpu.h"
#include "ops/attention.h"

namespace switchglu::cuda {

/// A *partial* is a row's attention over some of its positions: the head's unnormalized outputs,
/// and then the largest logit and the sum of the exponentials. The padding spreads rows over the
/// banks.
constexpr int partial_floats(int head_dim) { return head_dim + 8; }

struct AttentionParams {
  Attention attention;
  int first_tile = 0;  ///< where there are partials, the tiles before it have one token each
  // These are for the decoding kernel.
  int tile_tokens = 1;              ///< the most in a query tile, each of which has its own blocks
  bool leaves_dense_tiles = false;  ///< those within the indexer's budget, to the prefill kernel
  int splits = 1;
  int tile_keys = 0;          ///< 0 where even a split without keys writes its partial
  float* partials = nullptr;  ///< [token][head][split], where the merge kernel takes the splits
};

struct AttentionKernel {
  KernelFn<AttentionParams> kernel;
  int rows, keys, threads, shared_bytes;  ///< of a block
};

/// Hopper's prefill kernel takes 16-bit heads of up to this many columns.
inline constexpr int kMaxWgmmaHeadDim = 128;
/// Only a build with WGMMA has this.
AttentionKernel wgmma_attention_kernel(DType dtype, int head_dim);

}  // namespace switchglu::cuda
