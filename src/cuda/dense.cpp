#include "cuda/dense.h"

#include <algorithm>

#include "backend/linear.h"

namespace switchglu::cuda {

void launch_dense(const Linear& linear, const Input& x, const Gpu& gpu) {
  constexpr int kWantedBytes = 72 << 10;  // so that a block fits beside those of an expert product
  const PackedMatrix& weights = linear.weights;
  const Layout layout(weights.spec);
  const int tokens = linear.tokens;
  const auto element_bytes = static_cast<int>(size_of(linear.dtype));
  // Narrow tiles spread a few tokens over more multiprocessors.
  const int fewest =
      ceil_div(tokens * std::min(layout.strips, gpu.multiprocessors), gpu.multiprocessors);
  const int tile = std::min(round_up(fewest, kTokenTile), dense_tokens(element_bytes));
  // The padding spreads eight tokens over all banks.
  const int token_pitch = (slab_columns(layout.slab.bits) + 8) * element_bytes;
  // An MMA reads a whole tile of tokens. What lies past the last one stays in sums that are
  // dropped.
  const int staged = std::min(tile, tokens);
  const int stage_bytes = layout.slab.bytes + staged * token_pitch;
  const int stages = std::clamp(kWantedBytes / (kDenseWarps * stage_bytes), 1,
                                ceil_div(layout.slabs, kDenseWarps));
  const DenseProduct product{.layout = layout,
                             .matrix = matrix_in(weights.data, weights.spec),
                             .x = x,
                             .tokens = tokens,
                             .y = linear.y,
                             .y_type = linear.y_type,
                             .tile = tile,
                             .stage_bytes = stage_bytes,
                             .stages = stages,
                             .token_pitch = token_pitch};
  const Grid grid{
      dim3(layout.strips, ceil_div(tokens, tile)), kDenseWarps * kWarpSize,
      kDenseWarps * stages * stage_bytes + (round_up(staged, kTokenTile) - staged) * token_pitch};
  visit_float(linear.dtype, [&]<class X>(X) {
    Launcher{gpu, linear.stream}(dense_entry<X>(weights.spec.format), grid, product);
  });
}

}  // namespace switchglu::cuda
