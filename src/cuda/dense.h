#pragma once

// One matrix for every token, as the host describes it to the kernel.

#include "cuda/product.h"

namespace switchglu::cuda {

inline constexpr int kDenseWarps = 8;
inline constexpr int kDenseStages = 4;  ///< at most

/// A *narrow* block has one strip and one MMA's tokens, and so few registers that many fit on a
/// multiprocessor. A *wide* one has more of both, and reads the tokens less often.
constexpr int dense_strips(bool is_wide) { return is_wide ? kWarpStrips : 1; }
constexpr int dense_tokens(bool is_wide, std::size_t element_bytes) {
  return is_wide ? static_cast<int>(64 / element_bytes) : kTokenTile;
}
constexpr int dense_blocks(bool is_wide) { return is_wide ? 2 : 4; }

struct DenseProduct {
  Layout layout;
  Matrix matrix;
  Input x;
  int tokens = 0;
  void* y = nullptr;
  DType y_type = DType::kFloat32;
  int tile = 0;  ///< tokens in a block
  /// Each warp has `stages` of them: a slab of each strip, and then those columns of the tokens.
  int stage_bytes = 0;
  int stages = 0;
  int token_pitch = 0;
};

/// It needs no workspace.
void launch_dense(const Linear& linear, const Input& x, const Gpu& gpu);

/// Compiled in a file for each X.
template <class X>
Entry<DenseProduct> dense_entry(const Format& format, bool is_wide);

}  // namespace switchglu::cuda
