// The grouped GEMM on unpacked weights. A thread packs one block at a time into memory of its own,
// which stays in its cache, and the packed weights' kernels take it from there.

#include <omp.h>

#include <algorithm>
#include <utility>

#include "cpu/gemm/grouped_gemm.h"
#include "ops/gather_qmm.h"

namespace switchglu::cpu {

namespace {

/// Bounds the staged rows of x, and the threads' blocks.
constexpr std::int64_t kPartBytes = 64 << 20;
constexpr std::int64_t kMaxThreads = 256;

struct Workspace {
  Workspace(void* buffer, const UnpackedGemm& op)
      : block_spec{op.spec.format, 1, kBlockRows, op.spec.columns},
        block_bytes(Layout(block_spec).matrix_bytes),
        threads(
            static_cast<int>(std::clamp<std::int64_t>(kPartBytes / block_bytes, 1, kMaxThreads))),
        chunk_rows(static_cast<int>(
            std::min<std::int64_t>({op.rows, kPartBytes / (4 * op.spec.columns), kMaxChunkPairs}))),
        arena(buffer),
        ids(arena.take<int>(chunk_rows)),
        m_tiles(arena, chunk_rows, static_cast<int>(op.spec.experts)),
        x(arena, block_spec, chunk_rows),
        blocks(arena.take<std::byte>(threads * block_bytes)) {}

  MatrixSpec block_spec;
  std::int64_t block_bytes;
  int threads;
  int chunk_rows;
  Arena arena;
  int* ids;
  MTiles m_tiles;
  StagedRows x;
  std::byte* blocks;
};

/// Finishes a block of row `row`.
void write(const Kernels& kernels, const UnpackedGemm& op, const Layout& layout, int row, int block,
           const BlockRow& outputs) {
  BlockRow values = outputs;
  const std::int64_t at = std::int64_t{row} * layout.rows + std::int64_t{block} * kBlockRows;
  const int count = layout.rows_in(block);
  visit_float(op.dtype, [&]<class T>(T) {
    if (op.up != nullptr) {
      BlockRow up{};
      for (int i = 0; i < count; ++i) up[i] = to_float(static_cast<const T*>(op.up)[at + i]);
      kernels.activate({Activation::Kind::kSwiGLU}, &values, &up, 1);
    }
    for (int i = 0; i < count; ++i) static_cast<T*>(op.y)[at + i] = from_float<T>(values[i]);
  });
}

/// Runs the passes over `count` rows from `first` on.
void run_chunk(WorkStealer& stealer, const Kernels& kernels, const UnpackedGemm& op,
               Workspace& workspace, int first, int count) {
  const MatrixSpec& spec = op.spec;
  const Layout layout(spec);
  std::byte* mine = workspace.blocks + omp_get_thread_num() * workspace.block_bytes;
  const PackedMatrix packed{workspace.block_spec, mine};
  const GroupedGemm gemm(packed, kernels, workspace.x, RowOf::kPair, 1);

#pragma omp for schedule(static)
  for (int row = 0; row < count; ++row) {
    const auto [expert, x_row] = op.broadcast.source(first + row);
    workspace.ids[row] = expert;
    gemm.stage(op.x, op.dtype, x_row, row);
    for (int block = 0; expert == kNoId && block < layout.blocks; ++block) {
      write(kernels, op, layout, first + row, block, {});
    }
  }
#pragma omp single
  workspace.m_tiles.sort({.ids = {workspace.ids},
                          .tokens = count,
                          .top_k = 1,
                          .experts = static_cast<int>(spec.experts)});

  for_each_block(stealer, workspace.m_tiles, layout.blocks, [&](MTile m_tile, int block) {
    const std::int64_t row =
        std::exchange(m_tile.expert, 0) * spec.rows + block * std::int64_t{kBlockRows};
    pack_rows(op.weights.from_row(spec, row), layout.rows_in(block), gemm.layout(), mine);
    TileRows outputs;
    gemm.multiply(m_tile, 0, outputs.data(), mine);
    for (int i = 0; i < m_tile.count; ++i) {
      write(kernels, op, layout, first + m_tile.pairs[i], block, outputs[i]);
    }
  });
}

}  // namespace

std::size_t workspace_of(const UnpackedGemm& op) { return Workspace(nullptr, op).arena.used(); }

void run(const UnpackedGemm& op, const OpContext& context) {
  const Kernels& kernels = tiled_kernels(context);
  Workspace workspace(context.workspace, op);
  const int threads = is_worth_threads(workspace.chunk_rows, op.spec)
                          ? std::min(thread_count(), workspace.threads)
                          : 1;
  WorkStealer stealer(threads);
#pragma omp parallel num_threads(threads)
  for (std::int64_t first = 0; first < op.rows; first += workspace.chunk_rows) {
    run_chunk(stealer, kernels, op, workspace, static_cast<int>(first),
              std::min(workspace.chunk_rows, static_cast<int>(op.rows - first)));
    watch_for_contention();
  }
}

}  // namespace switchglu::cpu
