#pragma once

// One matrix for every token, as the host describes it to the kernel.

#include "cuda/product.h"

namespace switchglu::cuda {

inline constexpr int kDenseWarps = 8;
/// The most tokens in a block.
constexpr int dense_tokens(std::size_t element_bytes) { return element_bytes == 2 ? 32 : 16; }

struct DenseProduct {
  Layout layout;
  Matrix matrix;
  Input x;
  int tokens = 0;
  void* y = nullptr;
  DType y_type = DType::kFloat32;
  int tile = 0;  ///< tokens in a block
  /// Each warp has `stages` of them, each a slab and then those columns of the block's tokens.
  int stage_bytes = 0;
  int stages = 0;
  int token_pitch = 0;
};

/// It needs no workspace.
void launch_dense(const Linear& linear, const Input& x, const Gpu& gpu);

/// Compiled in a file for each X.
template <class X>
Entry<DenseProduct> dense_entry(const Format& format);

}  // namespace switchglu::cuda
