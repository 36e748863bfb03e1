#include <algorithm>
#include <span>
#include <utility>

#include "cuda/chain/params.h"
#include "cuda/gemm/heuristics.h"

namespace switchglu::cuda {

namespace {

using Shape = ChainShape;
using enum ChainGemv::Role;

constexpr int kWidestKTile = tile_k(8);
constexpr int kStreams = ChainStreams::kCount;
constexpr int kLineBytes = 128;
constexpr int kElementBytes = sizeof(BFloat16);

/// Builds a chain's GEMVs in their order.
class ChainBuilder {
 public:
  ChainBuilder(const GemvChain& chain, const Gpu& gpu)
      : chain_(chain), gpu_(gpu), exchange_(buffer(chain.number)) {}

  std::optional<ChainLaunch> build() {
    if (next_low_rank_ + (has_streams_ ? 4 : 0) > ChainParams::kMaxGemvs) return std::nullopt;
    params_.tokens = tokens_;
    params_.top_k = chain_.top_k;
    params_.activation = chain_.experts.activation;
    params_.next_buffer = buffer(chain_.number + 1);
    params_.buffer_chunks = buffer_bytes_ / Shape::kChunkBytes;

    params_.inputs_end = next_low_rank_;
    params_.injections = chain_.streams.injections;

    const ChainGemv& experts_x = add_output_projection();
    add_router(experts_x);
    add_input_projections(add_experts(experts_x));
    if (chain_.cache) add_cache();
    if (!fits_ || std::cmp_greater(exchange_.used(), buffer_bytes_)) return std::nullopt;
    choose_prefetches();
    return divide_shared_memory();
  }

 private:
  std::span<ChainGemv> gemvs() { return std::span(params_.gemvs).first(params_.gemv_count); }

  [[nodiscard]] std::byte* buffer(int number) const {
    if (chain_.exchange == nullptr) return nullptr;
    return chain_.exchange + std::ptrdiff_t{number % 2} * buffer_bytes_;
  }

  /// Returns the bytes of a padded row of x, in a GEMV of so many tokens.
  static int stride_of(int columns, int tokens) {
    return round_up(columns, kWidestKTile) * kElementBytes + (tokens > 1 ? Shape::kChunkBytes : 0);
  }

  /// Appends a GEMV, and divides it into tasks. It reads the result of `source`, if there is one.
  ChainGemv& add(ChainGemv::Role role, const PackedMatrix& weights, const ChainGemv* source,
                 int n_tile_tasks = 1) {
    const Layout layout(weights.spec);
    const bool is_dense = role != kGateUp && role != kDown;
    const int streams = role == kReduce ? kStreams : 1;
    const int groups = is_dense ? streams : tokens_;
    const int task_tokens = is_dense ? tokens_ : 1;
    const int rows = role == kDown ? top_k_ : task_tokens;
    const int stride = stride_of(layout.k / streams, task_tokens);
    int index = role == kInput ? next_input_++ : int{role};
    if (role == kReduce || role == kExpand) index = next_low_rank_++;
    params_.order[params_.gemv_count++] = index;
    ChainGemv& gemv = params_.gemvs[index];
    gemv = {.role = role,
            .layout = layout,
            .weights = {WeightParts(weights)},
            .x_stride = stride,
            .x_chunks = rows * stride / Shape::kChunkBytes,
            // A dense GEMV starts with the blocks that had the least of the one before.
            .first_block = is_dense ? next_block_ : 0,
            .groups = Divisor(groups),
            .group_blocks = Divisor(gpu_.sm_count / groups),
            .tasks = layout.n_tiles * n_tile_tasks / (role == kExpand ? kStreams : 1),
            .n_tile_tasks = Divisor(n_tile_tasks),
            .task_k_tiles = layout.k_tiles / (role == kRouter ? n_tile_tasks : streams),
            .task_tokens = Divisor(task_tokens),
            .y_stride = layout.n,
            .format = weights.spec.format};
    if (source != nullptr) {
      gemv.x = static_cast<const std::byte*>(source->y);
      gemv.x_group_stride = source->n_tile_tasks.value * source->y_stride * kElementBytes;
    }
    if (source != nullptr && (role == kRouter || role == kInput)) {
      gemv.squares = source->norm.squares;
      gemv.epsilon = source->norm.epsilon;
    }
    next_block_ = (gemv.first_block + gemv.tasks * groups) % gpu_.sm_count;
    params_.sums_start = std::max(params_.sums_start, round_up(rows * stride, kLineBytes));
    fits_ &= !weights.spec.is_permuted() && layout.k % kTileN == 0 &&
             gemv.tasks + gpu_.sm_count < Divisor::kLimit;
    return gemv;
  }

  /// Has a GEMV write so many rows to the exchange, for a GEMV of so many `tokens`.
  void hand_on(ChainGemv& gemv, int rows, int tokens) {
    gemv.y_stride = stride_of(gemv.layout.n, tokens) / kElementBytes;
    gemv.y = exchange_.take<BFloat16>(std::int64_t{rows} * gemv.y_stride);
  }

  void end_in_norm(ChainGemv& gemv, const DeferredNorm& norm, const float* residual) {
    hand_on(gemv, tokens_, tokens_);
    gemv.residual = residual;
    gemv.norm = norm;
    gemv.norm.squares = exchange_.take<float>(std::int64_t{tokens_} * gemv.layout.n_tiles);
    fits_ &= gemv.layout.n_tiles * sizeof(float) % Shape::kChunkBytes == 0;
  }

  /// Has a GEMV end in a hyper-connection, and returns the GEMV that writes the next part's x.
  const ChainGemv& end_in_streams(ChainGemv& gemv, const DeferredNorm& norm,
                                  const ChainStreams::LowRank& weights) {
    hand_on(gemv, kStreams, 1);
    gemv.norm = norm;
    gemv.norm.squares = exchange_.take<float>(std::int64_t{kStreams} * gemv.layout.n_tiles);

    ChainGemv& reduce = add(kReduce, weights.down, &gemv);
    reduce.group_k_tiles = reduce.task_k_tiles;
    reduce.y_stride = reduce.layout.padded_n();
    reduce.y = exchange_.take<float>(std::int64_t{kStreams} * reduce.y_stride);

    // The epilogue writes its x, and mixes the streams that `gemv` has handed on.
    ChainGemv& expand = add(kExpand, weights.up, &gemv);
    expand.x_chunks = 0;
    expand.part_n_tiles = expand.tasks;
    expand.y = exchange_.take<BFloat16>(norm.columns);
    fits_ &= tokens_ == 1 && norm.columns % kWidestKTile == 0 && !weights.down.spec.has_bias &&
             !weights.up.spec.has_bias && reduce.layout.n == expand.layout.k + kStreams;
    return expand;
  }

  /// Returns the GEMV that writes the experts' x.
  const ChainGemv& add_output_projection() {
    const Gemm& gemm = chain_.output_projection;
    ChainGemv& gemv = add(kOutput, gemm.weights, nullptr);
    gemv.x = static_cast<const std::byte*>(gemm.x);
    gemv.x_chunks = 0;
    fits_ &= is_aligned(gemm.x, Shape::kChunkBytes);
    if (has_streams_) return end_in_streams(gemv, gemm.norms.output, chain_.streams.before_experts);
    end_in_norm(gemv, gemm.norms.output, gemm.norms.output.residual);
    // Other blocks add down's result to it.
    if (chain_.input_count > 0)
      gemv.norm.residual = exchange_.take<float>(std::int64_t{tokens_} * gemv.layout.n);
    return gemv;
  }

  /// A router has few N-tiles, so blocks take parts of them, and the selection adds those.
  void add_router(const ChainGemv& source) {
    int parts = Shape::kMaxRouterParts;
    while (Layout(chain_.router.spec).k_tiles % parts != 0) --parts;
    ChainGemv& gemv = add(kRouter, chain_.router, &source, parts);
    gemv.y_stride = gemv.layout.padded_n();
    gemv.y = exchange_.take<float>(std::int64_t{tokens_} * parts * gemv.y_stride);
    fits_ &= chain_.top_k.experts <= Shape::kMaxExperts;
  }

  /// Returns the GEMV that writes the x of any input projections.
  const ChainGemv& add_experts(const ChainGemv& source) {
    const ExpertBank& bank = chain_.experts;
    ChainGemv& gate_up = add(kGateUp, bank.gate, &source, top_k_);
    gate_up.weights[1] = WeightParts(bank.up);
    if (tokens_ == 1) gate_up.x_chunks = 0;
    hand_on(gate_up, tokens_ * top_k_, 1);
    fits_ &= bank.activation.has_gate();

    ChainGemv& down = add(kDown, bank.down, &gate_up);
    down.y = chain_.y;
    if (chain_.input_count == 0) return down;
    const DeferredNorm& norm = chain_.input_projections.front().norms.input;
    if (has_streams_) return end_in_streams(down, norm, chain_.streams.before_inputs);
    end_in_norm(down, norm, source.norm.residual);
    return down;
  }

  void add_input_projections(const ChainGemv& source) {
    for (const Gemm& gemm : std::span(chain_.input_projections).first(chain_.input_count)) {
      ChainGemv& gemv = add(kInput, gemm.weights, &source);
      gemv.y = gemm.y;
      fits_ &= gemv.layout.n % kTileN == 0 && is_aligned(gemm.y, 2 * kElementBytes);
      if (!gemm.shares_input) continue;
      gemv.x_chunks = 0;
      gemv.squares = nullptr;
    }
  }

  /// A block knows only its own token's routing, and one block has to post all the misses.
  void add_cache() {
    params_.cache = chain_.cache;
    params_.host_outcome = exchange_.take<std::uint32_t>(2);
    fits_ &= tokens_ == 1;
  }

  /// Divides a GEMV's tasks into items, and returns the size of a block's sums.
  int divide_tasks(ChainGemv& gemv) const {
    int task_n_tiles = gemv.role == kGateUp ? 2 : 1;
    if (gemv.role == kDown) task_n_tiles = top_k_;
    if (gemv.role == kExpand) task_n_tiles = kStreams;
    const int n_tiles = ceil_div(gemv.tasks, gemv.group_blocks.value) * task_n_tiles;
    const int stage_k_tiles = params_.stage_bytes / gemv.layout.k_tile.bytes;
    const auto block_items = [&](int size) { return n_tiles * ceil_div(gemv.task_k_tiles, size); };
    const auto stage_items = [&](int size) {
      return std::min({stage_k_tiles / size, block_items(size), Shape::kConsumerWarps});
    };
    // A scheduler needs two warps to stay busy, and an item costs a K-tile beyond its own.
    const auto time = [&](int size) {
      return ceil_div(block_items(size), stage_items(size)) * (size + 1) *
             std::max(ceil_div(stage_items(size), kWarpgroupWarps), 2);
    };
    int size = 1;
    for (int more = 2; more <= std::min(stage_k_tiles, gemv.task_k_tiles); ++more) {
      if (time(more) < time(size)) size = more;
    }
    gemv.item_k_tiles = size;
    gemv.splits = Divisor(ceil_div(gemv.task_k_tiles, size));
    gemv.task_items = Divisor(task_n_tiles * gemv.splits.value);
    gemv.stage_items = Divisor(stage_items(size));
    return block_items(size) * gemv.task_tokens.value * kTileN * static_cast<int>(sizeof(float));
  }

  /// Returns the bytes of gate and up that a block reads.
  [[nodiscard]] std::int64_t gate_up_bytes() const {
    const ChainGemv& gemv = params_.gemvs[kGateUp];
    return gemv.layout.n_tile_start(2 * ceil_div(gemv.tasks, gemv.group_blocks.value));
  }

  /// A prefetch only pays while the memory is idle, and large ones evict what the blocks need
  /// sooner.
  void choose_prefetches() {
    constexpr std::int64_t kMaxInputBytes = 16 << 20;
    std::int64_t input_bytes = 0;
    for (const ChainGemv& gemv : gemvs().subspan(kInput, chain_.input_count))
      input_bytes += gemv.layout.n_tile_start(gemv.layout.n_tiles);
    params_.prefetches_inputs = tokens_ == 1 && input_bytes <= kMaxInputBytes;
    params_.prefetches_likely_experts =
        chain_.top_k.bias == nullptr && chain_.top_k.experts >= 2 * kWarpSize;
  }

  /// Where the stages can still hold all of gate and up, a block leaves room for one of attention.
  /// Each of the two then has its loads in flight while the other runs. A block of the delta rule
  /// is smaller and has more to load, so it gets room even at the stages' expense.
  std::optional<ChainLaunch> divide_shared_memory() {
    constexpr int kAttentionBytes = 92 << 10;  // see `ShortTilesShape`; it matters only for speed
    constexpr int kMinRingBytes = 64 << 10;
    const int room = gpu_.shared_bytes - Shape::kStaticBytes;
    // Smaller stages make more items, whose sums may then need more room.
    for (int sums_bytes = 0; params_.stages_start < params_.sums_start + sums_bytes;) {
      params_.stages_start = params_.sums_start + round_up(sums_bytes, kLineBytes);
      int ring_bytes = room - params_.stages_start;
      if (ring_bytes - kAttentionBytes >= gate_up_bytes()) {
        ring_bytes -= kAttentionBytes;
      } else if (chain_.precedes_delta_rule &&
                 ring_bytes - Shape::kDeltaRuleBytes >= kMinRingBytes) {
        ring_bytes -= Shape::kDeltaRuleBytes;
      }
      if (ring_bytes < kMinRingBytes) return std::nullopt;
      params_.stage_bytes = ring_bytes / Shape::kStages / kLineBytes * kLineBytes;
      for (ChainGemv& gemv : gemvs()) sums_bytes = std::max(sums_bytes, divide_tasks(gemv));
    }
    const int bytes = params_.stages_start + Shape::kStages * params_.stage_bytes;
    // With more than half of an SM's memory, each block has an SM to itself.
    return ChainLaunch{
        params_, {{gpu_.sm_count}, {Shape::kThreads}, std::max(bytes, gpu_.shared_bytes / 2)}};
  }

  const GemvChain& chain_;
  const Gpu& gpu_;
  const int tokens_ = chain_.output_projection.tokens;
  const int top_k_ = chain_.top_k.rule.top_k + chain_.top_k.shared.count;
  const bool has_streams_ = chain_.streams.injections != nullptr;
  const int buffer_bytes_ = GemvChain::exchange_bytes(tokens_, has_streams_) / 2;
  Arena exchange_;
  ChainParams params_;
  bool fits_ = true;
  int next_block_ = 0;
  int next_input_ = kInput;
  int next_low_rank_ = kInput + chain_.input_count;
};

/// A chain dequantizes an expert once for each of its tokens. Returns whether that would take
/// longer than the launches that it saves.
bool repeats_too_much(const GemvChain& chain) {
  constexpr double kMaxRepeatedWeights = 64e6;
  const MatrixSpec& gate = chain.experts.gate.spec;
  const Routing routing{.tokens = chain.output_projection.tokens, .top_k = chain.top_k.rule.top_k};
  const double repeats = routing.pairs() - touched_experts(chain.top_k.experts, routing);
  return repeats * 3 * static_cast<double>(gate.rows * gate.columns) > kMaxRepeatedWeights;
}

}  // namespace

std::optional<ChainLaunch> tile_chain(const GemvChain& chain, const OpContext& context,
                                      const Gpu& gpu) {
  const Gemm& first = chain.output_projection;
  const bool is_possible = gpu.has_wgmma && first.dtype == DType::kBFloat16 && first.tokens >= 1 &&
                           first.tokens <= GemvChain::kMaxTokens;
  if (!is_possible || !context.options.persistent || context.batch_invariant ||
      repeats_too_much(chain)) {
    return std::nullopt;
  }
  return ChainBuilder(chain, gpu).build();
}

}  // namespace switchglu::cuda
