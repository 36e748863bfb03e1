// The launches of a gathered product on weights in MLX's layout.

#include "cuda/in_place.h"

#include <algorithm>
#include <bit>

#include "cuda/operators.h"
#include "cuda/passes.h"
#include "cuda/tiling.h"
#include "cuda/workspace.h"

namespace switchglu::cuda {
namespace {

/// Four blocks fit on a Hopper multiprocessor, and none has to ask for more than the usual.
constexpr int kStageBytes = 47 << 10;
constexpr int kLeastColumns = 128;

struct Workspace {
  explicit Workspace(const Gather& gather)
      : chunk_rows(std::min(gather.rows, kMaxChunkPairs)),
        arena(gather.workspace),
        ids(arena.take<int>(chunk_rows)),
        ledger(arena, chunk_rows) {}

  int chunk_rows;
  Arena arena;
  int* ids;
  Ledger ledger;
};

/// Whether reading each expert once saves more time than the sort and the staging take.
bool sorting_pays(const Gather& gather, int rows, const Gpu& gpu) {
  constexpr double kSortingSeconds = 15e-6;
  const double repeats = rows - touched_experts(gather.spec.experts, rows, 1);
  return repeats * static_cast<double>(gather.spec.expert_bytes()) >
         kSortingSeconds * gpu.bandwidth;
}

/// More strips share each token that a block stages, as long as there are blocks enough.
int strips_for(const Gather& gather, double jobs, const Gpu& gpu) {
  constexpr int kWantedBlocks = 6;  // for each multiprocessor
  const double strips = jobs * static_cast<double>(ceil_div(gather.spec.rows, kStripRows));
  const double most = strips / (kWantedBlocks * gpu.multiprocessors);
  return static_cast<int>(
      std::bit_floor(static_cast<unsigned>(std::clamp<double>(most, 1, kInPlaceWarps))));
}

/// The widest stage that fits. The padding spreads a warp's rows and tokens over the banks.
std::pair<InPlaceStage, int> stage_and_bytes(const Gather& gather, int strips, int tokens) {
  const Format& format = gather.spec.format;
  const int bits = format.info().bits;
  const int rows = strips * kStripRows;
  const int element_bytes = static_cast<int>(size_of(gather.dtype));
  const int whole = static_cast<int>(std::bit_ceil(static_cast<unsigned>(gather.spec.columns)));
  InPlaceStage stage{.strips = strips, .columns = std::max(whole, kLeastColumns)};
  for (;; stage.columns /= 2) {
    stage.code_pitch = stage.columns * bits / 8 + round_up(4 * bits, 16);
    stage.groups_at = rows * stage.code_pitch;
    stage.group_pitch = 8 * (stage.columns / format.group_size | 1);
    stage.tokens_at = stage.groups_at + rows * stage.group_pitch;
    stage.token_pitch = stage.columns * element_bytes + (element_bytes == 2 ? 64 : 16);
    const int bytes = stage.tokens_at + tokens * stage.token_pitch;
    if (bytes <= kStageBytes || stage.columns == kLeastColumns) {
      return {stage, std::max(bytes, tokens * kInPlaceSumPitch * 4)};
    }
  }
}

void launch_product(const InPlaceProduct& product, const Grid& grid, const Launcher& launch) {
  const bool is_sorted = product.schedule.pairs != nullptr;
  visit_float(product.gather.dtype, [&]<class X>(X) {
    launch(in_place_entry<X>(product.gather.spec.format, is_sorted), grid, product);
  });
}

void launch_rows(const InPlaceProduct& product, int rows, const Launcher& launch) {
  constexpr int kTurnColumns = 8 * kInPlaceStep;  // that a warp loads at once, at most
  constexpr int kWantedWarps = 24;                // for each multiprocessor
  const MatrixSpec& spec = product.gather.spec;
  const int strips = ceil_div(static_cast<int>(spec.rows), kStripRows);
  const int turns = ceil_div(static_cast<int>(spec.columns), kTurnColumns);
  const int wanted = kWantedWarps * launch.gpu.multiprocessors / (strips * rows);
  const int parts = ceil_div(turns, ceil_div(turns, std::clamp(wanted, 1, kInPlaceWarps)));
  const int block_strips = std::max(kInPlaceWarps / 2 / parts, 1);
  launch_product(product,
                 {dim3(ceil_div(strips, block_strips), rows), dim3(kWarpSize, parts, block_strips)},
                 launch);
}

void launch_sorted(InPlaceProduct product, int rows, const Workspace& workspace,
                   const Launcher& launch) {
  const Gather& gather = product.gather;
  const int experts = static_cast<int>(gather.spec.experts);
  const Routing routing{.ids = {workspace.ids}, .tokens = rows, .top_k = 1, .experts = experts};
  const int tokens = job_tokens(KernelKind::kStream, routing);  // in a job, at most
  product.schedule = workspace.ledger.schedule;
  launch_listing(launch, {gather.broadcast, product.first_row, rows, workspace.ids});
  launch_sort(launch, {.routing = routing, .schedule = product.schedule, .job_tokens = tokens});

  const double jobs = std::max<double>(touched_experts(experts, rows, 1), 1.0 * rows / tokens);
  const int strips = strips_for(gather, jobs, launch.gpu);
  const auto [stage, bytes] = stage_and_bytes(gather, strips, tokens);
  product.stage = stage;
  const int columns = ceil_div(static_cast<int>(gather.spec.rows), strips * kStripRows);
  const int most_jobs = std::min(rows, rows / tokens + experts + 1);
  launch_product(product, {dim3(columns, most_jobs), kInPlaceWarps * kWarpSize, bytes}, launch);
}

}  // namespace

std::size_t workspace_bytes(const Gather& gather) { return Workspace(gather).arena.used(); }

void launch(const Gather& gather, const Gpu& gpu) {
  const MatrixSpec& spec = gather.spec;
  const Workspace workspace(gather);
  InPlaceProduct product{
      .gather = gather,
      .x = {.data = gather.x,
            .pitch = static_cast<int>(spec.columns),
            .vectorized = is_aligned(gather.x, 16)},
      .group_shift = std::countr_zero(static_cast<unsigned>(spec.format.group_size)),
      .wide_codes = is_aligned(gather.weights.codes, 16) && spec.row_bytes() % 16 == 0};
  for (int left = gather.rows; left > 0; left -= workspace.chunk_rows) {
    product.first_row = gather.rows - left;
    const int rows = std::min(left, workspace.chunk_rows);
    if (sorting_pays(gather, rows, gpu)) {
      launch_sorted(product, rows, workspace, {gpu, gather.stream});
    } else {
      launch_rows(product, rows, {gpu, gather.stream});
    }
  }
}

}  // namespace switchglu::cuda
