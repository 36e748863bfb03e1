#include "cuda/cost_model.h"

#include <algorithm>
#include <cstdlib>

namespace switchglu::cuda {
namespace {

int knob(const char* name, int fallback) {
  const char* text = std::getenv(name);
  return text != nullptr && *text != 0 ? std::atoi(text) : fallback;
}

/// A block's static shared memory and the driver's own, with some to spare.
constexpr int kLatencyOverheadBytes = 3 << 10;
constexpr int kStreamOverheadBytes = 2 << 10;

int latency_stage_bytes(const Layout& layout, DType dtype) {
  return layout.slab_bytes + slab_columns(layout.bits) * static_cast<int>(size_of(dtype));
}

std::uint64_t policy() { return knob("K_EVICT", 1) ? 0x12F0000000000000 : 0x1000000000000000; }

Launch tile_latency(const Product& product, DType dtype, const Gpu& gpu) {
  const Layout& layout = product.layout;
  const Routing& routing = product.routing;
  const bool sums = product.epilogue == Epilogue::kSum;
  const int slots = sums ? routing.top_k : product.epilogue == Epilogue::kActivate ? 2 : 1;
  const dim3 blocks(layout.strips, sums ? routing.tokens : routing.pairs());

  const int stage_bytes = latency_stage_bytes(layout, dtype);
  const int budget =
      knob(sums ? "K_DKB" : "K_GKB", sums ? 72 : 48) * 1024 * (gpu.shared_bytes / 1024) / 227;
  const int wanted = knob(sums ? "K_DW" : "K_GW", sums ? 16 : 4);
  const int split = std::clamp(std::min(wanted, budget / stage_bytes) / slots, 1, layout.slabs);
  const int warps = slots * split;
  const int stages = std::clamp(budget / (warps * stage_bytes), 1,
                                std::min(ceil_div(layout.slabs, split), kMaxStages));
  return {{.stages = stages, .split = split, .stage_bytes = stage_bytes, .policy = policy()},
          {blocks, warps * kWarpSize, warps * stages * stage_bytes}};
}

Launch tile_stream(const Product& product, DType dtype, const Gpu& gpu) {
  const Layout& layout = product.layout;
  const int tokens = job_tokens(product.routing);
  const int stage_bytes = kStreamWarps * kStreamStrips * layout.slab_bytes +
                          tokens * staged_row_bytes(layout.bits, size_of(dtype));
  const int budget = gpu.shared_bytes / knob("K_BLOCKS", 4) - kStreamOverheadBytes;
  const int stages = std::min(knob("K_STAGES", 8), std::clamp(budget / stage_bytes, 2, kMaxStages));

  const bool activates = product.epilogue == Epilogue::kActivate;
  const int all_passes = activates ? ceil_div(layout.strips, kStreamWarps) : stream_columns(layout);
  const int passes = knob(activates ? "K_GP" : "K_DP", activates ? 1 : 2);
  const dim3 blocks(ceil_div(all_passes, passes), job_slots(product.routing));
  return {{.stages = stages,
           .passes = passes,
           .job_tokens = tokens,
           .stage_bytes = stage_bytes,
           .policy = policy()},
          {blocks, kStreamWarps * kWarpSize, stages * stage_bytes}};
}

Kernel kernel(KernelKind kind, std::string_view reason) {
  return {static_cast<int>(kind), kind == KernelKind::kLatency ? "latency" : "stream", reason};
}

}  // namespace

Kernel choose_kernel(const Problem& problem, const Layout& layout, const Gpu& gpu) {
  if (problem.batch_invariant) {
    return kernel(KernelKind::kStream, "batch invariance keeps one kernel for every batch size");
  }
  if (problem.tokens > knob("K_LAT", 1)) {
    return kernel(KernelKind::kStream, "each expert's weights stream past its tokens");
  }
  const int least_bytes = problem.top_k * latency_stage_bytes(layout, problem.dtype);
  if (problem.top_k > kLatencyMaxWarps || least_bytes + kLatencyOverheadBytes > gpu.shared_bytes) {
    return kernel(KernelKind::kStream, "a token's experts do not fit in one block");
  }
  return kernel(KernelKind::kLatency, "so few tokens share no experts worth grouping");
}

Launch tile(KernelKind kind, const Product& product, DType dtype, const Gpu& gpu) {
  return kind == KernelKind::kLatency ? tile_latency(product, dtype, gpu)
                                      : tile_stream(product, dtype, gpu);
}

int job_tokens(const Routing& routing) {
  return std::min(round_up(routing.tokens, kTokenTile), knob("K_JOB", kStreamTokens));
}

int job_slots(const Routing& routing) {
  const int pairs = routing.pairs();
  if (pairs <= kStreamScanPairs) return pairs;
  // Each expert, and the pairs without one, may leave one job partly filled.
  return std::min(pairs, pairs / job_tokens(routing) + routing.experts + 1);
}

int stream_columns(const Layout& layout) {
  return ceil_div(layout.strips, kStreamWarps * kStreamStrips);
}

}  // namespace switchglu::cuda
