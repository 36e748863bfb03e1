// A gathered product on weights in MLX's layout. A thread transposes one block at a time into
// memory of its own, which stays in its cache, and the packed weights' kernels take it from there.

#include <omp.h>

#include <algorithm>
#include <utility>

#include "backend/gather.h"
#include "core/system.h"
#include "cpu/pack.h"
#include "cpu/passes.h"
#include "cpu/paths.h"

namespace switchglu::cpu::in_place {
namespace {

/// Bounds the staged rows of x, and the threads' blocks.
constexpr std::int64_t kPartBytes = 64 << 20;
constexpr std::int64_t kMostThreads = 256;

struct Workspace {
  Workspace(void* buffer, const Gather& gather)
      : block_spec{gather.spec.format, 1, kBlockRows, gather.spec.columns},
        block_bytes(Layout(block_spec).expert_bytes),
        threads(
            static_cast<int>(std::clamp<std::int64_t>(kPartBytes / block_bytes, 1, kMostThreads))),
        chunk_rows(static_cast<int>(std::min<std::int64_t>(
            {gather.rows, kPartBytes / (4 * gather.spec.columns), kMaxChunkPairs}))),
        arena(buffer),
        ids(arena.take<int>(chunk_rows)),
        batches(arena, chunk_rows, static_cast<int>(gather.spec.experts)),
        x(arena, block_spec, chunk_rows),
        blocks(arena.take<std::byte>(threads * block_bytes)) {}

  MatrixSpec block_spec;
  std::int64_t block_bytes;
  int threads;
  int chunk_rows;
  Arena arena;
  int* ids;
  Batches batches;
  StagedRows x;
  std::byte* blocks;
};

/// Finishes a block of row `row`.
void write(const Kernels& kernels, const Gather& gather, const Layout& layout, int row, int block,
           BlockRow values) {
  const std::int64_t at = std::int64_t{row} * layout.rows + std::int64_t{block} * kBlockRows;
  const int count = layout.rows_in(block);
  visit_float(gather.dtype, [&]<class T>(T) {
    if (gather.up != nullptr) {
      BlockRow up{};
      for (int i = 0; i < count; ++i) up[i] = to_float(static_cast<const T*>(gather.up)[at + i]);
      kernels.activate({Activation::Kind::kSwiGLU}, &values, &up, 1);
    }
    for (int i = 0; i < count; ++i) static_cast<T*>(gather.y)[at + i] = from_float<T>(values[i]);
  });
}

/// A pass over `count` rows from `first` on.
void run_chunk(Dealer& dealer, const Kernels& kernels, const Gather& gather, Workspace& workspace,
               int first, int count) {
  const MatrixSpec& spec = gather.spec;
  const Layout layout(spec);
  std::byte* mine = workspace.blocks + omp_get_thread_num() * workspace.block_bytes;
  const PackedMatrix packed{workspace.block_spec, mine};
  const Product product(packed, kernels, workspace.x, RowOf::kPair, 1);

#pragma omp for schedule(static)
  for (int row = 0; row < count; ++row) {
    const auto [expert, x_row] = gather.broadcast.source(first + row);
    workspace.ids[row] = expert;
    product.stage(gather.x, gather.dtype, x_row, row);
    for (int block = 0; expert == kNowhere && block < layout.blocks; ++block) {
      write(kernels, gather, layout, first + row, block, {});
    }
  }
#pragma omp single
  workspace.batches.sort({.ids = {workspace.ids},
                          .tokens = count,
                          .top_k = 1,
                          .experts = static_cast<int>(spec.experts)});

  for_each_block(dealer, workspace.batches, layout.blocks, [&](Batch batch, int block) {
    const std::int64_t row =
        std::exchange(batch.expert, 0) * spec.rows + block * std::int64_t{kBlockRows};
    pack_rows(gather.weights.from_row(spec, row), layout.rows_in(block), product.layout(), mine);
    BatchRows outputs;
    product.multiply(batch, 0, outputs.data(), mine);
    for (int i = 0; i < batch.count; ++i) {
      write(kernels, gather, layout, first + batch.pairs[i], block, outputs[i]);
    }
  });
}

}  // namespace

std::size_t workspace_bytes(const Gather& gather) {
  return Workspace(nullptr, gather).arena.used();
}

void run(const Kernels& kernels, const Gather& gather) {
  Workspace workspace(gather.workspace, gather);
  const int threads = is_worth_threads(workspace.chunk_rows, gather.spec)
                          ? std::min(thread_count(), workspace.threads)
                          : 1;
  Dealer dealer(threads);
#pragma omp parallel num_threads(threads)
  for (std::int64_t first = 0; first < gather.rows; first += workspace.chunk_rows) {
    run_chunk(dealer, kernels, gather, workspace, static_cast<int>(first),
              std::min(workspace.chunk_rows, static_cast<int>(gather.rows - first)));
    watch_for_contention();
  }
}

}  // namespace switchglu::cpu::in_place
