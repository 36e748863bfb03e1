#include "cuda/tiling.h"

#include <algorithm>
#include <utility>

#include "cuda/variant.h"

namespace switchglu::cuda {
namespace {

/// Of shared memory, which the driver keeps for each block.
constexpr int kReservedBytes = 1 << 10;

/// One token's columns of a slab.
int token_bytes(const Slab& slab, DType dtype) {
  return slab_columns(slab.bits) * static_cast<int>(size_of(dtype));
}

/// What a block of the latency kernel may take of a multiprocessor.
struct Footprint {
  int warps;
  int percent;  ///< of its shared memory
};

/// Three blocks of gate and up fit beside one of down, so that a small layer is in flight all at
/// once. Down's blocks all fit once those have gone.
Footprint footprint_of(const Product& product, int whole_bytes, const Gpu& gpu) {
  constexpr int kHalf = kLatencyMaxWarps / 2;
  if (product.epilogue != Epilogue::kSum) return {kHalf, 28};
  const int blocks = ceil_div(product.layout.strips * product.routing.tokens, gpu.multiprocessors);
  if (blocks == 1 && whole_bytes <= gpu.shared_bytes / 3) return {kHalf, 34};
  if (blocks <= 2) return {kLatencyMaxWarps, 40};
  return {kHalf, 64 / std::min(blocks, 4)};
}

Launch tile_latency(const Product& product, const Format& format, DType dtype, const Gpu& gpu) {
  const Layout& layout = product.layout;
  const Routing& routing = product.routing;
  const bool sums = product.epilogue == Epilogue::kSum;
  const int matrices = product.epilogue == Epilogue::kActivate ? 2 : 1;
  const int slots = sums ? routing.top_k : matrices;

  const int slab_bytes = layout.slab.bytes + token_bytes(layout.slab, dtype);
  const Footprint footprint = footprint_of(product, slots * layout.slabs * slab_bytes, gpu);
  const int room = gpu.shared_bytes * footprint.percent / 100 / slab_bytes;
  const int segment = ceil_div(layout.slabs, std::max(std::min(footprint.warps, room) / slots, 1));
  const int parts = ceil_div(layout.slabs, segment);
  const int ring_slabs = std::clamp(room / (slots * parts), 1, segment);

  // A stage has a cost of its own, but a ring that is refilled should have two.
  const int most_slabs = visit_float(dtype, [&]<class X>(X) {
    return select_variant<X>(format,
                             []<class V>(V) { return kTokenTile * V::kStep / V::kSlabColumns; });
  });
  const bool is_whole = ring_slabs == segment;
  const int stage_slabs = is_whole
                              ? ceil_div(segment, ceil_div(segment, most_slabs))
                              : std::min({std::max(ring_slabs / 2, 2), ring_slabs, most_slabs});
  const int stages = is_whole ? ceil_div(segment, stage_slabs) : ring_slabs / stage_slabs;
  const Tiling tiling{.stages = std::min(stages, kMaxStages),
                      .stage_slabs = stage_slabs,
                      .stage_bytes = stage_slabs * slab_bytes,
                      .strip_pitch = stage_slabs * layout.slab.bytes,
                      .segment_slabs = segment};
  return {tiling,
          {.blocks = dim3(sums ? 1 : routing.top_k, routing.tokens, layout.strips),
           .threads = dim3(kWarpSize, parts, slots),
           .shared_bytes = slots * parts * tiling.stages * tiling.stage_bytes}};
}

/// Of a job of the stream kernel, in either product of a chain: down has about as many as gate has
/// slabs.
std::pair<int, int> fewest_and_most_tiles(const Layout& layout) {
  return std::minmax({ceil_div(layout.strips, kStreamWarps), layout.slabs});
}

/// A small layer leaves the rest of the GPU alone.
int queue_blocks(const Product& product, int resident, const Gpu& gpu) {
  const Routing& routing = product.routing;
  const int jobs = std::min(routing.pairs(), routing.experts + routing.pairs() / kPrefillGranule);
  const std::int64_t tiles = std::int64_t{jobs} * fewest_and_most_tiles(product.layout).second;
  return static_cast<int>(
      std::min<std::int64_t>(tiles, std::int64_t{resident} * gpu.multiprocessors));
}

/// What the kernels that take tiles from a queue have in common, where `warps` multiply.
Tiling queue_tiling(const Product& product, int warps, int blocks, const Gpu& gpu) {
  constexpr double kIdleSeconds = 2.5e-6;  // see `warm_up`
  const Layout& layout = product.layout;
  const int warp_strips = product.epilogue == Epilogue::kActivate ? 1 : kWarpStrips;
  const auto matrix_bytes = static_cast<double>(layout.strip_at(1, 0));
  const double wanted = std::min(kIdleSeconds * gpu.bandwidth / blocks, matrix_bytes);
  const int warm_bytes = std::max(static_cast<int>(wanted) / 16, 1) * 16;
  return {.columns = ceil_div(layout.strips, warps * warp_strips),
          .warm_bytes = warm_bytes,
          .warm_blocks = static_cast<int>(std::min<double>(matrix_bytes / warm_bytes, blocks))};
}

Launch tile_stream(const Product& product, DType dtype, const Gpu& gpu) {
  const Layout& layout = product.layout;
  const Routing& routing = product.routing;
  // With few tiles to go round, fewer blocks with longer rings keep more of them in flight.
  const double tiles = touched_experts(routing.experts, routing.tokens, routing.top_k) *
                       fewest_and_most_tiles(layout).first;
  const int resident = tiles < 4 * gpu.multiprocessors ? kStreamBlocks - 1 : kStreamBlocks;
  const int budget = gpu.shared_bytes / resident - kStreamOverheadBytes - kReservedBytes;
  const int blocks = queue_blocks(product, resident, gpu);

  Tiling tiling = queue_tiling(product, kStreamWarps, blocks, gpu);
  // Stages of two slabs halve the fetcher's work, if two such stages fit.
  for (const int slabs : {2, 1}) {
    tiling.stage_slabs = slabs;
    tiling.strip_pitch = slabs * layout.slab.bytes;
    // The padding spreads eight rows over all banks.
    tiling.token_pitch =
        slabs * token_bytes(layout.slab, dtype) + 8 * static_cast<int>(size_of(dtype));
    tiling.slabs_at = job_tokens(KernelKind::kStream, routing) * tiling.token_pitch;
    tiling.stage_bytes = tiling.slabs_at + kStreamWarps * kWarpStrips * tiling.strip_pitch;
    if (2 * tiling.stage_bytes <= budget) break;
  }
  // NOLINTNEXTLINE(*DivideZero): the loop above always runs
  tiling.stages = std::clamp(budget / tiling.stage_bytes, 2, kMaxStages);
  return {tiling, {dim3(blocks), kStreamThreads, tiling.stages * tiling.stage_bytes}};
}

Launch tile_prefill(const Product& product, DType dtype, const Gpu& gpu) {
  constexpr int kSwizzleSpan = 1024;
  const Slab& slab = product.layout.slab;
  const int blocks = queue_blocks(product, 1, gpu);
  Tiling tiling = queue_tiling(product, kPrefillWarps, blocks, gpu);
  tiling.strip_pitch = slab.bytes;
  tiling.slabs_at = kPrefillTokens * token_bytes(slab, dtype);
  tiling.stage_bytes =
      round_up(tiling.slabs_at + kPrefillWarps * kWarpStrips * slab.bytes, kSwizzleSpan);
  tiling.stages =
      std::min((gpu.shared_bytes - kPrefillOverheadBytes) / tiling.stage_bytes, kMaxStages);
  return {tiling, {dim3(blocks), kPrefillThreads, tiling.stages * tiling.stage_bytes}};
}

}  // namespace

Launch tile(KernelKind kind, const Product& product, const Format& format, DType dtype,
            const Gpu& gpu) {
  if (kind == KernelKind::kLatency) return tile_latency(product, format, dtype, gpu);
  return (kind == KernelKind::kStream ? tile_stream : tile_prefill)(product, dtype, gpu);
}

int job_tokens(KernelKind kind, const Routing& routing) {
  if (kind == KernelKind::kPrefill) return kPrefillTokens;
  // Room for an expert well above the average, and no more, leaves the most for weights.
  const int busy = std::min(routing.pairs() / routing.experts + 3 * kTokenTile / 2, routing.tokens);
  return std::min(round_up(busy, kTokenTile), kStreamTokens);
}

bool fits_latency_block(const Layout& layout, int top_k, DType dtype, const Gpu& gpu) {
  const int least_bytes = top_k * (layout.slab.bytes + token_bytes(layout.slab, dtype));
  return top_k <= kLatencyMaxWarps && least_bytes + kLatencyOverheadBytes <= gpu.shared_bytes;
}

}  // namespace switchglu::cuda
