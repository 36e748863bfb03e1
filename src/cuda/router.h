#pragma once

// A router's product, as the host describes it to the kernel.

#include "cuda/product.h"

namespace switchglu::cuda {

inline constexpr int kRouterWarps = 8;
/// The most tokens in a block.
constexpr int router_tokens(std::size_t element_bytes) { return element_bytes == 2 ? 32 : 16; }

struct RouterProduct {
  Layout layout;
  Matrix matrix;
  Input x;
  int tokens = 0;
  float* logits = nullptr;  ///< [tokens, rows]
  int tile = 0;             ///< tokens in a block
  /// Each warp has `stages` of them, each a slab and then those columns of the block's tokens.
  int stage_bytes = 0;
  int stages = 0;
  int token_pitch = 0;
};

/// `call` needs no workspace.
void launch_router(const PackedMatrix& weights, const Input& x, const Call& call, const Gpu& gpu);

/// Compiled in a file for each X.
template <class X>
Entry<RouterProduct> router_entry(const Format& format);

}  // namespace switchglu::cuda
