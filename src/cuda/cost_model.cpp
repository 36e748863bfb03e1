#include "cuda/cost_model.h"

#include <algorithm>

namespace switchglu::cuda {
namespace {

// The crossovers, measured on Hopper.

/// The latency kernel reads an expert again for each of its tokens, so it stops where more than
/// about one pair in ten would repeat an expert.
constexpr int kLatencyTokens = 4;
constexpr int kLatencyExpertsPerPair = 4;
/// Past this many tokens for the average expert, the stream kernel's arithmetic outlasts its reads.
constexpr int kStreamTokensPerExpert = 12;

/// Static shared memory and the driver's own, for one block.
constexpr int kBlockOverheadBytes = 3 << 10;

int element_bytes(DType dtype) { return static_cast<int>(size_of(dtype)); }

/// One slab and the token's columns that go with it.
int latency_slab_bytes(const Layout& layout, DType dtype) {
  return layout.slab.bytes + slab_columns(layout.slab.bits) * element_bytes(dtype);
}

/// Three blocks of gate and up should fit on a multiprocessor beside one of down, in shared memory
/// and in registers, so that a small layer is in flight all at once.
Launch tile_latency(const Product& product, DType dtype, const Gpu& gpu) {
  const Layout& layout = product.layout;
  const Routing& routing = product.routing;
  const bool sums = product.epilogue == Epilogue::kSum;
  const int matrices = product.epilogue == Epilogue::kActivate ? 2 : 1;
  const int slots = sums ? routing.top_k : matrices;

  // What a block has room for, and what it needs, in slabs.
  const int slab_bytes = latency_slab_bytes(layout, dtype);
  const int room = gpu.shared_bytes * (sums ? 32 : 21) / 100 / slab_bytes;
  const bool all_at_once = routing.tokens == 1 && slots * layout.slabs <= room;
  const int most_warps = sums && !all_at_once ? kLatencyMaxWarps : kLatencyMaxWarps / 2;

  const int share = ceil_div(layout.slabs, std::max(std::min(most_warps, room) / slots, 1));
  const int parts = ceil_div(layout.slabs, share);
  const int ring_slabs = std::clamp(room / (slots * parts), 1, share);
  // Down's slabs have all landed by the time that it may start, so one stage will do.
  const int stage_slabs = sums && ring_slabs == share ? share : std::clamp(ring_slabs / 2, 1, 4);
  const Tiling tiling{.stages = std::min(ring_slabs / stage_slabs, kMaxStages),
                      .stage_slabs = stage_slabs,
                      .stage_bytes = stage_slabs * slab_bytes,
                      .strip_pitch = stage_slabs * layout.slab.bytes,
                      .share_slabs = share};
  return {tiling,
          {.blocks = dim3(layout.strips, sums ? 1 : routing.top_k, routing.tokens),
           .threads = dim3(kWarpSize, parts, slots),
           .shared_bytes = slots * parts * tiling.stages * tiling.stage_bytes}};
}

/// Tiles for each job, if `warps` multiply two strips each.
int tile_columns(const Product& product, int warps) {
  return ceil_div(product.layout.strips, warps * (product.epilogue == Epilogue::kActivate ? 1 : 2));
}

Launch tile_stream(const Product& product, DType dtype, const Gpu& gpu) {
  const Slab& slab = product.layout.slab;
  const int budget = gpu.shared_bytes / kStreamBlocks - kBlockOverheadBytes;
  Tiling tiling{.columns = tile_columns(product, kStreamWarps)};
  // Stages of two slabs halve the producer's work, if two such stages fit.
  for (const int slabs : {2, 1}) {
    tiling.stage_slabs = slabs;
    tiling.strip_pitch = slabs * slab.bytes;
    // The padding spreads eight rows over all banks.
    tiling.token_pitch = (slabs * slab_columns(slab.bits) + 8) * element_bytes(dtype);
    tiling.stage_bytes = kStreamWarps * kStreamStrips * tiling.strip_pitch +
                         job_tokens(KernelKind::kStream, product.routing) * tiling.token_pitch;
    if (2 * tiling.stage_bytes <= budget) break;
  }
  // NOLINTNEXTLINE(*DivideZero): the loop above always runs
  tiling.stages = std::clamp(budget / tiling.stage_bytes, 2, kMaxStages);
  return {tiling,
          {dim3(kStreamBlocks * gpu.multiprocessors), kStreamThreads,
           tiling.stages * tiling.stage_bytes}};
}

Launch tile_prefill(const Product& product, DType dtype, const Gpu& gpu) {
  constexpr int kSwizzleSpan = 1024;  // which also holds the barriers
  const Slab& slab = product.layout.slab;
  const int token_bytes = kPrefillTokens * slab_columns(slab.bits) * element_bytes(dtype);
  const int stage_bytes =
      round_up(token_bytes + kPrefillWarps * kPrefillStrips * slab.bytes, kSwizzleSpan);
  const Tiling tiling{
      .stages = std::min((gpu.shared_bytes - kSwizzleSpan) / stage_bytes, kMaxStages),
      .stage_bytes = stage_bytes,
      .strip_pitch = slab.bytes,
      .columns = tile_columns(product, kPrefillWarps)};
  return {tiling, {dim3(gpu.multiprocessors), kPrefillThreads, tiling.stages * stage_bytes}};
}

/// The prefill kernel rounds weights to x's type, which must have their range.
bool rounds_safely(const Format& format, DType dtype) {
  const CodecInfo& codec = format.info();
  const DType magnitudes = codec.is_scaled() ? format.scale_type : codec.code_type.value_or(dtype);
  return has_range_of(dtype, magnitudes) &&
         (!codec.has_offsets || has_range_of(dtype, format.offset_type));
}

Kernel kernel(KernelKind kind, std::string_view reason) {
  constexpr std::string_view kNames[] = {"latency", "stream", "prefill"};
  return {static_cast<int>(kind), kNames[static_cast<int>(kind)], reason};
}

Kernel choose_for_many(const Problem& problem, std::span<const MatrixSpec> matrices,
                       const Gpu& gpu) {
  if (!gpu.has_wgmma) return kernel(KernelKind::kStream, "the prefill kernel needs Hopper");
  if (problem.dtype == DType::kFloat32) {
    return kernel(KernelKind::kStream, "the prefill kernel takes only 16-bit activations");
  }
  for (const MatrixSpec& matrix : matrices) {
    if (rounds_safely(matrix.format, problem.dtype)) continue;
    return kernel(KernelKind::kStream,
                  "the prefill kernel would round weights to float16, which lacks their range");
  }
  return kernel(KernelKind::kPrefill, "experts have tokens enough for warpgroup MMAs");
}

}  // namespace

Kernel choose_kernel(const Problem& problem, std::span<const MatrixSpec> matrices, const Gpu& gpu) {
  const MatrixSpec& last = matrices.back();
  if (problem.batch_invariant) {
    return kernel(KernelKind::kStream, "batch invariance keeps one kernel for every batch size");
  }
  if (problem.tokens > most_stream_tokens(last.experts, problem.top_k)) {
    return choose_for_many(problem, matrices, gpu);
  }
  const bool few_repeats = problem.tokens <= kLatencyTokens &&
                           // NOLINTNEXTLINE(*implicit-widening*): at most 4 x 32
                           problem.tokens * problem.top_k <= last.experts / kLatencyExpertsPerPair;
  if (problem.tokens > 1 && !few_repeats) {
    return kernel(KernelKind::kStream, "each expert's weights stream past its tokens");
  }
  const int least_bytes = problem.top_k * latency_slab_bytes(Layout(last), problem.dtype);
  if (problem.top_k > kLatencyMaxWarps || least_bytes + kBlockOverheadBytes > gpu.shared_bytes) {
    return kernel(KernelKind::kStream, "a token's experts do not fit in one block");
  }
  return kernel(KernelKind::kLatency, "so few tokens share too few experts to repay a sort");
}

int most_stream_tokens(std::int64_t experts, int top_k) {
  return std::max(static_cast<int>(kStreamTokensPerExpert * experts / top_k), kPrefillGranule);
}

Launch tile(KernelKind kind, const Product& product, DType dtype, const Gpu& gpu) {
  if (kind == KernelKind::kLatency) return tile_latency(product, dtype, gpu);
  return (kind == KernelKind::kStream ? tile_stream : tile_prefill)(product, dtype, gpu);
}

int job_tokens(KernelKind kind, const Routing& routing) {
  if (kind == KernelKind::kPrefill) return kPrefillTokens;
  // Room for an expert well above the average, and no more, leaves the most for weights.
  const int busy = std::min(routing.pairs() / routing.experts + 3 * kTokenTile / 2, routing.tokens);
  return std::min(round_up(busy, kTokenTile), kStreamTokens);
}

int stream_shares(const Layout& layout) {
  return round_up(ceil_div(layout.strips, kStreamStrips), kStreamWarps);
}

}  // namespace switchglu::cuda
