#include "cuda/gemm/heuristics.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <utility>

namespace switchglu::cuda {

namespace {

// The cost model's constants were measured on Hopper.

/// How many weights an SM dequantizes and multiplies by a few tokens in a cycle.
constexpr double kWeightsPerCycle = 29;
/// The share of a card's nominal bandwidth that reads reach.
constexpr double kReadEfficiency = 0.94;
/// What the sort, the tile scheduler and the sum cost.
constexpr double kSortSeconds = 5e-6;
/// The L2 cache serves most of the GEMV's repeated reads, but not all.
constexpr double kGemvPairsPerExpert = 1.25;
/// Past this many tokens for the average expert, `mma.sync`'s arithmetic outlasts the reads.
constexpr int kMmaTokensPerExpert = 8;
/// Past these many, FP8 saves more than the launches that quantize cost: with E4M3 codes, which
/// then need no conversion, with other exact codes, and with weights that the kernel has to round
/// to E4M3.
constexpr int kNativeFp8TokensPerExpert = 12;
constexpr int kExactFp8TokensPerExpert = 64;
constexpr int kRoundedFp8TokensPerExpert = 192;
/// FP8 WGMMAs accumulate with about 14 bits, so their error grows with the length of a sum.
constexpr int kMaxFp8Columns = 16384;
/// A matrix with this many N-tiles for each SM is a model's head.
constexpr int kManyNTiles = 16;
constexpr int kLineBytes = 128;
/// The driver keeps this much shared memory for each block.
constexpr int kReservedBytes = 1 << 10;

/// Returns how many experts the pairs spread over. Under expert parallelism a layer's `experts` are
/// only some of those.
int routed_experts(std::int64_t experts, const Routing& routing) {
  return std::max(static_cast<int>(experts), routing.expert_map.size);
}

/// Returns the size of one token's columns of a K-tile.
int token_bytes(const KTileLayout& k_tile, DType dtype) {
  return tile_k(k_tile.bits) * static_cast<int>(size_of(dtype));
}

/// A grouped GEMM dequantizes an expert once, and the GEMV once for each of its pairs.
bool sorting_pays(std::span<const MatrixSpec> matrices, const Routing& routing, const Gpu& gpu) {
  double reading = 0;
  double dequantizing = 0;
  for (const MatrixSpec& matrix : matrices) {
    reading += static_cast<double>(matrix.expert_bytes()) / (kReadEfficiency * gpu.bandwidth);
    dequantizing += static_cast<double>(matrix.rows * matrix.columns) /
                    (kWeightsPerCycle * gpu.sm_count * gpu.clock);
  }
  const std::int64_t local = matrices.front().experts;
  const double pairs =
      static_cast<double>(routing.pairs() * local) / routed_experts(local, routing);
  const double experts = touched_experts(local, routing);
  return pairs > kGemvPairsPerExpert * experts ||
         pairs * dequantizing > experts * std::max(reading, dequantizing) + kSortSeconds;
}

bool fp8_pays(const MatrixSpec& spec, const Routing& routing) {
  int least = spec.format.has_exact_fp8() ? kExactFp8TokensPerExpert : kRoundedFp8TokensPerExpert;
  if (spec.format.info().bits == 8) least = kNativeFp8TokensPerExpert;
  return fp8_group_size(spec.format) != 0 && !spec.exceeds_e4m3 && spec.columns <= kMaxFp8Columns &&
         routing.pairs() > std::int64_t{least} * routed_experts(spec.experts, routing);
}

/// Returns whether a block of the GEMV can sum `top_k` N-tiles.
bool fits_gemv_block(const Layout& layout, int top_k, DType dtype, const Gpu& gpu) {
  const int least_bytes = top_k * (layout.k_tile.bytes + token_bytes(layout.k_tile, dtype));
  return top_k <= GemvShape::kMaxWarps && least_bytes + GemvShape::kStaticBytes <= gpu.shared_bytes;
}

/// What a block of the GEMV may take of an SM.
struct Footprint {
  int warps;
  int percent;  ///< of its shared memory
};

/// Three blocks of gate and up fit beside one of down, so that a small layer is in flight all at
/// once. Down's blocks all fit once those have gone.
Footprint gemv_footprint(const GemmParams& gemm, int whole_bytes, const Gpu& gpu) {
  constexpr int kHalf = GemvShape::kMaxWarps / 2;
  if (gemm.routing.ids.data == nullptr && gemm.epilogue != Epilogue::kActivate) {
    // A head has blocks enough without many splits, and a low-rank projection has too few.
    const Layout& layout = gemm.layout;
    if (gemm.epilogue == Epilogue::kStoreFloat32 && layout.n_tiles >= kManyNTiles * gpu.sm_count)
      return {2, 28};
    if (layout.n_tiles * gemm.routing.tokens <= gpu.sm_count / 4 && layout.k > 4096)
      return {GemvShape::kMaxWarps, 45};
  }
  if (gemm.epilogue != Epilogue::kScaleAndSum) return {kHalf, 28};
  const int blocks = ceil_div(gemm.layout.n_tiles * gemm.routing.tokens, gpu.sm_count);
  if (blocks == 1 && whole_bytes <= gpu.shared_bytes / 3) return {kHalf, 34};
  if (blocks <= 2) return {GemvShape::kMaxWarps, 40};
  return {kHalf, 64 / std::min(blocks, 4)};
}

TiledLaunch tile_gemv(const GemmParams& gemm, const Format& format, DType dtype, const Gpu& gpu) {
  const Layout& layout = gemm.layout;
  const Routing& routing = gemm.routing;
  const bool sums = gemm.epilogue == Epilogue::kScaleAndSum;
  const int matrices = gemm.epilogue == Epilogue::kActivate ? 2 : 1;
  const int slots = sums ? routing.top_k : matrices;

  const int k_tile_bytes = layout.k_tile.bytes + token_bytes(layout.k_tile, dtype);
  const Footprint footprint = gemv_footprint(gemm, slots * layout.k_tiles * k_tile_bytes, gpu);
  const int room = gpu.shared_bytes * footprint.percent / 100 / k_tile_bytes;
  const int warp_k_tiles =
      ceil_div(layout.k_tiles, std::max(std::min(footprint.warps, room) / slots, 1));
  const int splits = ceil_div(layout.k_tiles, warp_k_tiles);
  const int in_flight = std::clamp(room / (slots * splits), 1, warp_k_tiles);

  // A stage holds at most eight scale steps. Each stage has a cost of its own, but a pipeline that
  // is refilled should have two.
  const CodecInfo& codec = format.info();
  const int scale_k = codec.has_super_blocks()
                          ? format.scale_columns()
                          : scale_step(codec.group_sizes, specialized_group_size(format, dtype));
  const int limit = kMmaTokens * scale_k / tile_k(layout.k_tile.bits);
  const bool is_whole = in_flight == warp_k_tiles;
  const int stage_k_tiles = is_whole ? ceil_div(warp_k_tiles, ceil_div(warp_k_tiles, limit))
                                     : std::min({std::max(in_flight / 2, 2), in_flight, limit});
  const int stages = is_whole ? ceil_div(warp_k_tiles, stage_k_tiles) : in_flight / stage_k_tiles;
  // A stage whose parts start on no multiple of 128 bytes makes a call a fifth slower.
  const int weight_bytes = round_up(stage_k_tiles * layout.k_tile.bytes, kLineBytes);
  const Tiling tiling{
      .stages = std::min(stages, kMaxStages),
      .stage_k_tiles = stage_k_tiles,
      .stage_bytes = weight_bytes + stage_k_tiles * token_bytes(layout.k_tile, dtype),
      .n_tile_stride = weight_bytes,
      .warp_k_tiles = warp_k_tiles};
  return {tiling,
          {.blocks = {sums ? 1 : routing.top_k, routing.tokens, layout.n_tiles},
           .threads = {kWarpSize, splits, slots},
           .shared_bytes = slots * splits * tiling.stages * tiling.stage_bytes}};
}

/// Bounds an M-tile's work tiles in either of two back-to-back GEMMs. Down has about as many as
/// gate has K-tiles.
std::pair<int, int> fewest_and_most_tiles(const Layout& layout) {
  return std::minmax({ceil_div(layout.n_tiles, GroupedMmaShape::kConsumerWarps), layout.k_tiles});
}

/// Returns the grid of a persistent kernel. A small layer leaves the rest of the GPU alone.
int persistent_blocks(const GemmParams& gemm, int blocks_per_sm, const Gpu& gpu) {
  const Routing& routing = gemm.routing;
  const int m_tiles =
      std::min(routing.pairs(), routing.experts + routing.pairs() / GroupedWgmmaShape::kStepM);
  const std::int64_t tiles = std::int64_t{m_tiles} * fewest_and_most_tiles(gemm.layout).second;
  return static_cast<int>(
      std::min<std::int64_t>(tiles, std::int64_t{blocks_per_sm} * gpu.sm_count));
}

/// Returns the part of the tiling that the grouped GEMMs have in common.
Tiling grouped_tiling(const GemmParams& gemm, int consumer_warps, int blocks, const Gpu& gpu) {
  constexpr double kIdleSeconds = 2.5e-6;  // see `prefetch_first_weights`
  const Layout& layout = gemm.layout;
  const int warp_n_tiles = gemm.epilogue == Epilogue::kActivate ? 1 : kWarpNTiles;
  const auto matrix_bytes = static_cast<double>(layout.n_tile_start(layout.n_tiles));
  const double wanted = std::min(kIdleSeconds * gpu.bandwidth / blocks, matrix_bytes);
  const int prefetch_bytes = std::max(static_cast<int>(wanted) / 16, 1) * 16;
  return {
      .n_blocks = ceil_div(layout.n_tiles, consumer_warps * warp_n_tiles),
      .prefetch_bytes = prefetch_bytes,
      .prefetch_blocks = static_cast<int>(std::min<double>(matrix_bytes / prefetch_bytes, blocks))};
}

/// Room for an expert well above the average, and no more, leaves the most for weights.
int stream_tile_m(const Routing& routing) {
  const int average = routing.pairs() / routed_experts(routing.experts, routing);
  const int busy = std::min(average + 3 * kMmaTokens / 2, routing.tokens);
  return std::min(round_up(busy, kMmaTokens), GroupedMmaShape::kTileM);
}

TiledLaunch tile_grouped_mma(const GemmParams& gemm, DType dtype, const Gpu& gpu) {
  using Shape = GroupedMmaShape;
  const Layout& layout = gemm.layout;
  const Routing& routing = gemm.routing;
  // With few tiles to go round, fewer blocks with longer pipelines keep more of them in flight.
  const double tiles =
      touched_experts(routing.experts, routing) * fewest_and_most_tiles(layout).first;
  const int blocks_per_sm =
      tiles < 4 * gpu.sm_count ? Shape::kBlocksPerSm - 1 : Shape::kBlocksPerSm;
  const int budget = gpu.shared_bytes / blocks_per_sm - Shape::kStaticBytes - kReservedBytes;
  const int blocks = persistent_blocks(gemm, blocks_per_sm, gpu);

  Tiling tiling = grouped_tiling(gemm, Shape::kConsumerWarps, blocks, gpu);
  // Stages of two K-tiles halve the producer's work, if two such stages fit.
  for (const int k_tiles : {2, 1}) {
    tiling.stage_k_tiles = k_tiles;
    tiling.n_tile_stride = k_tiles * layout.k_tile.bytes;
    // The padding spreads eight rows over all banks.
    tiling.token_stride =
        k_tiles * token_bytes(layout.k_tile, dtype) + 8 * static_cast<int>(size_of(dtype));
    tiling.weights_start = stream_tile_m(routing) * tiling.token_stride;
    tiling.stage_bytes =
        tiling.weights_start + Shape::kConsumerWarps * kWarpNTiles * tiling.n_tile_stride;
    if (2 * tiling.stage_bytes <= budget) break;
  }
  // NOLINTNEXTLINE(*DivideZero): the loop above always runs
  tiling.stages = std::clamp(budget / tiling.stage_bytes, 2, kMaxStages);
  return {tiling, {{blocks}, {Shape::kThreads}, tiling.stages * tiling.stage_bytes}};
}

/// Returns the most tokens with which two stages fit, or 0 if those are too few to be of use.
int prefill_mma_tile_m(const KTileLayout& k_tile, const Gpu& gpu) {
  using Shape = PrefillMmaShape;
  const int room = (gpu.shared_bytes - Shape::kStaticBytes) / 2 -
                   Shape::kConsumerWarps * kWarpNTiles * k_tile.bytes;
  const int tokens = room / Shape::token_stride(k_tile.bits);
  return tokens < Shape::kTileM / 2 ? 0 : (tokens < Shape::kTileM ? 1 : 2) * Shape::kTileM / 2;
}

TiledLaunch tile_prefill_mma(const GemmParams& gemm, const Gpu& gpu) {
  using Shape = PrefillMmaShape;
  const KTileLayout& k_tile = gemm.layout.k_tile;
  const int blocks = persistent_blocks(gemm, Shape::kBlocksPerSm, gpu);
  Tiling tiling = grouped_tiling(gemm, Shape::kConsumerWarps, blocks, gpu);
  tiling.n_tile_stride = k_tile.bytes;
  tiling.token_stride = Shape::token_stride(k_tile.bits);
  tiling.weights_start = prefill_mma_tile_m(k_tile, gpu) * tiling.token_stride;
  tiling.stage_bytes = tiling.weights_start + Shape::kConsumerWarps * kWarpNTiles * k_tile.bytes;
  tiling.stages =
      std::min((gpu.shared_bytes - Shape::kStaticBytes) / tiling.stage_bytes, kMaxStages);
  return {tiling, {{blocks}, {Shape::kThreads}, tiling.stages * tiling.stage_bytes}};
}

TiledLaunch tile_grouped_wgmma(const GemmParams& gemm, DType dtype, const Gpu& gpu) {
  using Shape = GroupedWgmmaShape;
  constexpr int kSwizzleAtomBytes = 1024;
  const KTileLayout& k_tile = gemm.layout.k_tile;
  const int blocks = persistent_blocks(gemm, 1, gpu);
  Tiling tiling = grouped_tiling(gemm, Shape::kConsumerWarps, blocks, gpu);
  tiling.n_tile_stride = k_tile.bytes;
  tiling.weights_start = Shape::kTileM * token_bytes(k_tile, dtype);
  tiling.stage_bytes = round_up(
      tiling.weights_start + Shape::kConsumerWarps * kWarpNTiles * k_tile.bytes, kSwizzleAtomBytes);
  tiling.stages =
      std::min((gpu.shared_bytes - Shape::kStaticBytes) / tiling.stage_bytes, kMaxStages);
  return {tiling, {{blocks}, {Shape::kThreads}, tiling.stages * tiling.stage_bytes}};
}

Grid unpacked_gemv_grid(const MatrixSpec& spec, int rows, const Gpu& gpu) {
  constexpr int kWarpColumns = 8 * UnpackedShape::kScaleK;  // that a warp loads at once, at most
  constexpr int kWantedWarps = 24;                          // on each SM
  const int n_tiles = ceil_div(static_cast<int>(spec.rows), kTileN);
  const int loads = ceil_div(static_cast<int>(spec.columns), kWarpColumns);
  const int wanted = kWantedWarps * gpu.sm_count / (n_tiles * rows);
  const int splits = ceil_div(loads, ceil_div(loads, std::clamp(wanted, 1, UnpackedShape::kWarps)));
  const int block_n_tiles = std::max(UnpackedShape::kWarps / 2 / splits, 1);
  return {{ceil_div(n_tiles, block_n_tiles), rows}, {kWarpSize, splits, block_n_tiles}};
}

/// Returns the widest stage that fits, and its size. Padding spreads rows and tokens over the
/// banks.
std::pair<UnpackedStage, int> unpacked_stage(const MatrixSpec& spec, DType dtype, int n_tiles,
                                             int tokens) {
  // Four blocks fit on a Hopper SM, and none has to opt in to more than the default 48 KB.
  constexpr int kStageBytes = 47 << 10;
  constexpr int kMinColumns = 128;
  const int bits = spec.format.info().bits;
  const int rows = n_tiles * kTileN;
  const int element_bytes = static_cast<int>(size_of(dtype));
  const int whole = static_cast<int>(std::bit_ceil(static_cast<unsigned>(spec.columns)));
  UnpackedStage stage{.n_tiles = n_tiles, .columns = std::max(whole, kMinColumns)};
  for (;; stage.columns /= 2) {
    stage.code_stride = stage.columns * bits / 8 + round_up(4 * bits, 16);
    stage.groups_start = rows * stage.code_stride;
    stage.group_stride = 8 * (stage.columns / spec.format.group_size | 1);
    stage.tokens_start = stage.groups_start + rows * stage.group_stride;
    stage.token_stride = stage.columns * element_bytes + (element_bytes == 2 ? 64 : 16);
    const int bytes = stage.tokens_start + tokens * stage.token_stride;
    if (bytes <= kStageBytes || stage.columns == kMinColumns) {
      return {stage, std::max(bytes, tokens * UnpackedShape::kSumStride * 4)};
    }
  }
}

}  // namespace

double touched_experts(std::int64_t experts, const Routing& routing) {
  const double chance = std::min(1.0 * routing.top_k / routed_experts(experts, routing), 1.0);
  return static_cast<double>(experts) * (1 - std::pow(1 - chance, routing.tokens));
}

bool takes_fp8(std::span<const MatrixSpec> matrices, const Routing& routing,
               const OpContext& context, const Gpu& gpu) {
  return context.quantizes_activations && !context.batch_invariant && gpu.has_wgmma &&
         std::ranges::all_of(matrices,
                             [&](const MatrixSpec& spec) { return fp8_pays(spec, routing); });
}

CallPlan choose_kernel(std::span<const MatrixSpec> matrices, const ExpertCall& call,
                       const OpContext& context, const Gpu& gpu) {
  using enum GemmKernel;
  const auto take = [](GemmKernel kernel, std::string_view reason) -> CallPlan {
    constexpr std::array<std::string_view, 5> kNames{"latency", "stream", "prefill/mma", "prefill",
                                                     "prefill/fp8"};
    return {.kernel = static_cast<int>(kernel),
            .kernel_name = kNames[static_cast<int>(kernel)],
            .reason = reason};
  };
  const Routing& routing = call.routing;
  const std::int64_t experts = matrices.front().experts;
  if (context.batch_invariant)
    return take(kGroupedMma, "batch invariance keeps one kernel for every batch size");
  const int mapped_limit =
      std::min(max_stream_tokens(routed_experts(experts, routing), routing.top_k, gpu),
               kMaxMappedStreamTokens);
  if (routing.tokens > std::max(max_stream_tokens(experts, routing.top_k, gpu), mapped_limit)) {
    if (call.dtype == DType::kFloat32)
      return take(kGroupedMma, "the prefill kernel takes only 16-bit activations");
    if (takes_fp8(matrices, routing, context, gpu)) {
      return take(kGroupedFp8,
                  "act_bits=8 quantizes the activations, since experts have many tokens");
    }
    if (std::ranges::any_of(matrices,
                            [&](const MatrixSpec& spec) { return spec.exceeds(call.dtype); })) {
      return take(kGroupedMma, "the prefill kernel would lose digits of such scales");
    }
    if (gpu.has_wgmma) return take(kGroupedWgmma, "experts have tokens enough for warpgroup MMAs");
    if (tile_m(kPrefillMma, matrices, routing, gpu) == 0) {
      return take(kGroupedMma, "the prefill kernel's stages of such weights do not fit this card");
    }
    return take(kPrefillMma, "experts have tokens enough to repay dequantizing whole weights");
  }
  if (routing.tokens > 1 && sorting_pays(matrices, routing, gpu)) {
    return take(kGroupedMma, "each expert's weights stream past its tokens");
  }
  if (!fits_gemv_block(Layout(matrices.back()), routing.top_k, call.dtype, gpu)) {
    return take(kGroupedMma, "a token's experts do not fit in one block");
  }
  return take(kGemv, "so few tokens share too few experts to repay a sort");
}

DenseKernel choose_dense_kernel(const Gemm& gemm, bool batch_invariant, const Gpu& gpu) {
  using enum DenseKernel;
  // The skinny GEMM reads the tokens again for every few N-tiles, but the grouped GEMMs have too
  // few tiles below this.
  constexpr int kMaxTokens = 96;
  if (batch_invariant) return kSkinny;
  if (gemm.y_type == gemm.dtype)
    return gemm.tokens > 1 && gemm.tokens <= kMaxTokens ? kSkinny : kAsExperts;
  // The experts' kernels write float32 only in whole N-tiles.
  const std::int64_t rows = gemm.weights.spec.rows;
  if (rows % kTileN != 0) return kSkinny;
  if (gemm.tokens == 1) return kAsExperts;
  return rows / kTileN >= std::int64_t{kManyNTiles} * gpu.sm_count ? kStream : kSkinny;
}

int max_stream_tokens(std::int64_t experts, int top_k, const Gpu& gpu) {
  // The narrowest loop of the prefill kernel on `mma.sync` is twice as wide as the narrowest WGMMA.
  const int factor = gpu.has_wgmma ? 1 : 2;
  return factor * std::max(static_cast<int>(kMmaTokensPerExpert * experts / top_k),
                           GroupedWgmmaShape::kStepM);
}

int tile_m(GemmKernel kernel, std::span<const MatrixSpec> matrices, const Routing& routing,
           const Gpu& gpu) {
  if (!is_prefill(kernel)) return stream_tile_m(routing);
  if (kernel != GemmKernel::kPrefillMma) return GroupedWgmmaShape::kTileM;
  int tokens = PrefillMmaShape::kTileM;
  for (const MatrixSpec& matrix : matrices)
    tokens = std::min(tokens, prefill_mma_tile_m(Layout(matrix).k_tile, gpu));
  return tokens;
}

int specialized_group_size(const Format& format, DType dtype) {
  const CodecInfo& codec = format.info();
  const bool has_one_type = codec.scale_types.size() == 1;
  if (codec.group_sizes.size() <= 1) return has_one_type ? format.group_size : 0;
  if (codec.has_zero_points) return dtype == DType::kFloat32 ? 0 : format.group_size;
  // Only the common cases have kernels of their own, and float32 need not be quick.
  const DType usual = has_one_type ? codec.scale_types.front() : dtype;
  const bool is_common = dtype != DType::kFloat32 && format.scale_type == usual &&
                         (!codec.has_offsets || format.offset_type == usual) &&
                         (format.group_size >= 64 || codec.bits == 4);
  return is_common ? format.group_size : 0;
}

int fp8_group_size(const Format& format) {
  const CodecInfo& codec = format.info();
  // E4M3 codes are never rounded a second time.
  if (!codec.has_gpu_fp8 || (codec.bits == 8 && !format.has_exact_fp8())) return 0;
  return specialized_group_size(
      format, format.scale_type == DType::kFloat16 ? DType::kFloat16 : DType::kBFloat16);
}

TiledLaunch tile(GemmKernel kernel, const GemmParams& gemm, const Format& format, DType dtype,
                 const Gpu& gpu) {
  if (kernel == GemmKernel::kGemv) return tile_gemv(gemm, format, dtype, gpu);
  if (kernel == GemmKernel::kGroupedMma) return tile_grouped_mma(gemm, dtype, gpu);
  if (kernel == GemmKernel::kPrefillMma) return tile_prefill_mma(gemm, gpu);
  return tile_grouped_wgmma(gemm, kernel == GemmKernel::kGroupedFp8 ? DType::kE4M3 : dtype, gpu);
}

SkinnyLaunch tile_skinny(const Layout& layout, int tokens, DType dtype, const Gpu& gpu) {
  using Shape = SkinnyShape;
  constexpr int kNarrowBytes = 72 << 10;  // so that a block fits beside those of the experts' GEMV
  const auto element_bytes = static_cast<int>(size_of(dtype));
  // The padding spreads eight tokens over all banks.
  const int token_stride = (tile_k(layout.k_tile.bits) + 8) * element_bytes;

  const int wide_bytes = Shape::n_tiles(true) * layout.k_tile.bytes +
                         Shape::tile_m(true, element_bytes) * token_stride;
  const bool is_wide = tokens > kMmaTokens &&
                       layout.n_tiles * ceil_div(tokens, kMmaTokens) > gpu.sm_count &&
                       Shape::kWarps * wide_bytes <= gpu.shared_bytes;
  const int n_blocks = ceil_div(layout.n_tiles, Shape::n_tiles(is_wide));
  // Short M-tiles spread a few tokens over more SMs, but part of an MMA costs as much as a whole
  // one.
  const int fewest = round_up(ceil_div(tokens, std::max(gpu.sm_count / n_blocks, 1)), kMmaTokens);
  const int tile_tokens = std::min(fewest, Shape::tile_m(is_wide, element_bytes));
  const Dim3 blocks{n_blocks, ceil_div(tokens, tile_tokens)};

  // An MMA reads eight tokens, but a lone token can stand in for all the others.
  const int stage_bytes = Shape::n_tiles(is_wide) * layout.k_tile.bytes +
                          (tokens == 1 ? 1 : tile_tokens) * token_stride;
  const bool owns_sm = is_wide || (tokens > kMmaTokens && blocks.x * blocks.y <= gpu.sm_count / 2);
  const int room = owns_sm ? gpu.shared_bytes - 2 * kReservedBytes : kNarrowBytes;
  const int stages =
      std::clamp(room / (Shape::kWarps * stage_bytes), 1,
                 std::min(ceil_div(layout.k_tiles, Shape::kWarps), Shape::kMaxStages));
  return {{{.stages = stages,
            .stage_bytes = stage_bytes,
            .token_stride = tokens == 1 ? 0 : token_stride},
           {blocks, {Shape::kWarps * kWarpSize}, Shape::kWarps * stages * stage_bytes}},
          is_wide,
          tile_tokens};
}

UnpackedLaunch tile_unpacked(const MatrixSpec& spec, int rows, DType dtype, const Gpu& gpu) {
  constexpr double kSortAndStageSeconds = 15e-6;
  constexpr int kWantedBlocks = 6;  // on each SM
  const auto experts = static_cast<int>(spec.experts);
  const double touched = touched_experts(experts, {.tokens = rows, .top_k = 1});
  if ((rows - touched) * static_cast<double>(spec.expert_bytes()) <=
      kSortAndStageSeconds * gpu.bandwidth) {
    return {0, {}, unpacked_gemv_grid(spec, rows, gpu)};
  }
  const int tokens = stream_tile_m({.tokens = rows, .top_k = 1, .experts = experts});
  // More N-tiles share each token that a block loads, as long as there are blocks enough.
  const double all_tiles =
      std::max(touched, 1.0 * rows / tokens) * static_cast<double>(ceil_div(spec.rows, kTileN));
  const double limit =
      std::clamp<double>(all_tiles / (kWantedBlocks * gpu.sm_count), 1, UnpackedShape::kWarps);
  const auto n_tiles = static_cast<int>(std::bit_floor(static_cast<unsigned>(limit)));
  const auto [stage, bytes] = unpacked_stage(spec, dtype, n_tiles, tokens);
  const Dim3 blocks{ceil_div(static_cast<int>(spec.rows), n_tiles * kTileN),
                    std::min(rows, rows / tokens + experts + 1)};
  return {tokens, stage, {blocks, {UnpackedShape::kThreads}, bytes}};
}

}  // namespace switchglu::cuda
