#include "cuda/router.h"

#include <algorithm>

namespace switchglu::cuda {

void launch_router(const PackedMatrix& weights, const Input& x, const Call& call, const Gpu& gpu) {
  constexpr int kWantedBytes = 72 << 10;  // so that a block fits beside those of an expert product
  static_assert(kLogitGranule % kStripRows == 0, "logits have no padding");
  const Layout layout(weights.spec);
  const int tokens = call.routing.tokens;
  const auto element_bytes = static_cast<int>(size_of(call.dtype));
  // Narrow tiles spread a few tokens over more multiprocessors.
  const int fewest = ceil_div(tokens * layout.strips, gpu.multiprocessors);
  const int tile = std::min(round_up(fewest, kTokenTile), router_tokens(element_bytes));
  // The padding spreads eight tokens over all banks.
  const int token_pitch = (slab_columns(layout.slab.bits) + 8) * element_bytes;
  const int stage_bytes = layout.slab.bytes + tile * token_pitch;
  const int stages = std::clamp(kWantedBytes / (kRouterWarps * stage_bytes), 1,
                                ceil_div(layout.slabs, kRouterWarps));
  const RouterProduct product{.layout = layout,
                              .matrix = matrix_in(weights.data, weights.spec),
                              .x = x,
                              .tokens = tokens,
                              .logits = static_cast<float*>(call.y),
                              .tile = tile,
                              .stage_bytes = stage_bytes,
                              .stages = stages,
                              .token_pitch = token_pitch};
  const Grid grid{dim3(layout.strips, ceil_div(tokens, tile)), kRouterWarps * kWarpSize,
                  kRouterWarps * stages * stage_bytes};
  visit_float(call.dtype, [&]<class X>(X) {
    Launcher{gpu, call.stream}(router_entry<X>(weights.spec.format), grid, product);
  });
}

}  // namespace switchglu::cuda
