#include "cuda/dense.h"

#include <algorithm>

#include "backend/linear.h"

namespace switchglu::cuda {

void launch_dense(const Linear& linear, const Input& x, const Gpu& gpu) {
  constexpr int kNarrowBytes = 72 << 10;  // so that a block fits beside those of an expert product
  constexpr int kReservedBytes = 2 << 10;
  const PackedMatrix& weights = linear.weights;
  const Layout layout(weights.spec);
  const int tokens = linear.tokens;
  const int multiprocessors = gpu.multiprocessors;
  const auto element_bytes = static_cast<int>(size_of(linear.dtype));
  // The padding spreads eight tokens over all banks.
  const int token_pitch = (slab_columns(layout.slab.bits) + 8) * element_bytes;

  const int wide_bytes =
      kWarpStrips * layout.slab.bytes + dense_tokens(true, element_bytes) * token_pitch;
  const bool is_wide = tokens > kTokenTile &&
                       layout.strips * ceil_div(tokens, kTokenTile) > multiprocessors &&
                       kDenseWarps * wide_bytes <= gpu.shared_bytes;
  const int columns = ceil_div(layout.strips, dense_strips(is_wide));
  // Short tiles spread a few tokens over more multiprocessors.
  const int fewest = ceil_div(tokens, std::max(multiprocessors / columns, 1));
  const int tile = std::min(round_up(fewest, kTokenTile), dense_tokens(is_wide, element_bytes));
  const dim3 blocks(columns, ceil_div(tokens, tile));
  const int crowd = static_cast<int>(ceil_div(blocks.x * blocks.y, multiprocessors));

  // An MMA reads whole tiles of tokens, but a lone token can stand in for all the others.
  const int staged = tokens == 1 ? 1 : tile;
  const int stage_bytes = dense_strips(is_wide) * layout.slab.bytes + staged * token_pitch;
  const int room = is_wide ? gpu.shared_bytes / std::min(crowd, dense_blocks(true)) - kReservedBytes
                           : kNarrowBytes;
  const int stages = std::clamp(room / (kDenseWarps * stage_bytes), 1,
                                std::min(ceil_div(layout.slabs, kDenseWarps), kDenseStages));
  const DenseProduct product{.layout = layout,
                             .matrix = matrix_in(weights.data, weights.spec),
                             .x = x,
                             .tokens = tokens,
                             .y = linear.y,
                             .y_type = linear.y_type,
                             .tile = tile,
                             .stage_bytes = stage_bytes,
                             .stages = stages,
                             .token_pitch = tokens == 1 ? 0 : token_pitch};
  const Grid grid{blocks, kDenseWarps * kWarpSize, kDenseWarps * stages * stage_bytes};
  visit_float(linear.dtype, [&]<class X>(X) {
    Launcher{gpu, linear.stream}(dense_entry<X>(weights.spec.format, is_wide), grid, product);
  });
}

}  // namespace switchglu::cuda
