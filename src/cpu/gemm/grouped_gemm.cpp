#include "cpu/gemm/grouped_gemm.h"

#include <algorithm>
#include <utility>

namespace switchglu::cpu {

namespace {

constexpr int kLineFloats = kCacheLine / sizeof(float);

/// Returns an odd number of cache lines, so that a column of several rows spreads over the cache's
/// sets.
std::int64_t row_stride(const Layout& layout) {
  const std::int64_t floats = layout.columns + ceil_div(layout.columns, layout.span_columns);
  return (ceil_div(floats, kLineFloats) | 1) * kLineFloats;
}

void write_tiles(const ExpertCall& call, DType y_type, const Layout& layout, int row, int first,
                 int tiles, const BlockRow& values) {
  const int column = first * kTileRows;
  const int count = std::min(tiles * kTileRows, layout.rows - column);
  visit_float(y_type, [&]<class T>(T) {
    T* y = static_cast<T*>(call.y) + std::int64_t{row} * layout.rows + column;
    for (int i = 0; i < count; ++i) y[i] = from_float<T>(values[i]);
  });
}

}  // namespace
MTiles::MTiles(Arena& arena, int pairs, int experts)
    : next_place_(arena.take<int>(experts)),
      places_(arena.take<int>(pairs)),
      sorted_(arena.take<int>(pairs)),
      m_tiles_(arena.take<MTile>(std::min(pairs, experts) + pairs / kMaxTileM)) {}

void MTiles::sort(const Routing& routing) {
  std::fill_n(next_place_, routing.experts, 0);
  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int expert = routing.expert(pair);
    if (expert != kNoId) ++next_place_[expert];
  }

  count_ = 0;
  int place = 0;
  for (int expert = 0; expert < routing.experts; ++expert) {
    // An expert's M-tiles are of even size, so that none decodes the weights for only a few tokens.
    for (int left = std::exchange(next_place_[expert], place); left > 0;) {
      const int count = ceil_div(left, ceil_div(left, kMaxTileM));
      m_tiles_[count_++] = {expert, place, count, sorted_ + place};
      place += count;
      left -= count;
    }
  }

  for (int pair = 0; pair < routing.pairs(); ++pair) {
    const int expert = routing.expert(pair);
    if (expert == kNoId) continue;
    places_[pair] = next_place_[expert]++;
    sorted_[places_[pair]] = pair;
  }
}

StagedRows::StagedRows(Arena& arena, const MatrixSpec& spec, int rows)
    : stride_(row_stride(Layout(spec))), data_(arena.take<float>(rows * stride_)) {}

GroupedGemm::GroupedGemm(const PackedMatrix& matrix, const Kernels& kernels,
                         const StagedRows& inputs, RowOf row_of, int top_k)
    : matrix_(matrix),
      layout_(matrix.spec),
      kernels_(kernels.codecs[matrix.spec.format.codec]),
      inputs_(inputs),
      row_of_(row_of),
      top_k_(top_k) {}

void GroupedGemm::stage(const void* x, DType dtype, int from, int row) const {
  const std::size_t row_bytes = layout_.columns * size_of(dtype);
  kernels_.stage(layout_, static_cast<const std::byte*>(x) + from * row_bytes, dtype, 0,
                 layout_.columns, inputs_[row]);
}

void GroupedGemm::stage(const BlockRow& values, int block, int row) const {
  const int first = block * kBlockRows;
  const int count = std::min(kBlockRows, layout_.columns - first);
  kernels_.stage(layout_, values.data(), DType::kFloat32, first, count, inputs_[row]);
}

void GroupedGemm::prefetch_inputs(const MTile& m_tile) const {
  constexpr int kMaxTokens = 4;
  if (m_tile.count > kMaxTokens) return;
  const float* end = inputs_[m_tile.first + m_tile.count];
  for (const float* line = inputs_[m_tile.first]; line < end; line += kLineFloats) {
    __builtin_prefetch(line, 0, 2);
  }
}

void GroupedGemm::multiply(const MTile& m_tile, int block, BlockRow* outputs,
                           const std::byte* next) const {
  multiply_tiles(m_tile, block * kBlockTiles, kBlockTiles, outputs, next);
}

void GroupedGemm::multiply_tiles(const MTile& m_tile, int first, int count, BlockRow* outputs,
                                 const std::byte* next) const {
  std::array<const float*, kMaxTileM> rows;
  for (int i = 0; i < m_tile.count; ++i) {
    switch (row_of_) {
      case RowOf::kToken: rows[i] = inputs_[m_tile.pairs[i] / top_k_]; break;
      case RowOf::kPair: rows[i] = inputs_[m_tile.pairs[i]]; break;
      case RowOf::kSortedPair: rows[i] = inputs_[m_tile.first + i]; break;
    }
  }
  const std::byte* expert = address(m_tile.expert, 0);
  const Block weights{
      .spec = matrix_.spec,
      .layout = layout_,
      .expert = expert,
      .first_tile = first,
      .last_tile = std::min(first + count, layout_.tiles) - 1,
      .next = next != nullptr ? next : expert + (first + count) * layout_.tile_bytes};
  kernels_.multiply(weights, rows.data(), m_tile.count, outputs);
}

bool is_worth_threads(int pairs, const MatrixSpec& spec) {
  constexpr std::int64_t kMinWeights = std::int64_t{1} << 16;
  return pairs * spec.rows * spec.columns >= kMinWeights;
}

void stage_x(const ExpertCall& call, const void* x, const GroupedGemm& gemm) {
  const int rows = call.x_per_pair ? call.routing.pairs() : call.routing.tokens;
#pragma omp for schedule(guided)
  for (int row = 0; row < rows; ++row) gemm.stage(x, call.dtype, row, row);
}

void write_y(const ExpertCall& call, DType y_type, const Layout& layout, int row, int block,
             const BlockRow& values) {
  write_tiles(call, y_type, layout, row, block * kBlockTiles, kBlockTiles, values);
}

void multiply_into_y(WorkStealer& stealer, const ExpertCall& call, DType y_type,
                     const MTiles& m_tiles, const GroupedGemm& gemm) {
  const Layout& layout = gemm.layout();
#pragma omp for schedule(static) nowait
  for (int pair = 0; pair < call.routing.pairs(); ++pair) {
    if (call.routing.expert(pair) != kNoId) continue;
    for (int block = 0; block < layout.blocks; ++block) {
      write_y(call, y_type, layout, pair, block, {});
    }
  }
  // A router has too few blocks for many threads, and one core cannot read them quickly.
  const std::int64_t all_tiles = std::ssize(m_tiles.all()) * layout.tiles;
  const auto tiles = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div(all_tiles, stealer.threads()), 1, kBlockTiles));
  steal_blocks(stealer, m_tiles, ceil_div(layout.tiles, tiles), [&](const MTile& m_tile, int part) {
    TileRows outputs;
    gemm.multiply_tiles(m_tile, part * tiles, tiles, outputs.data());
    for (int i = 0; i < m_tile.count; ++i) {
      write_tiles(call, y_type, layout, m_tile.pairs[i], part * tiles, tiles, outputs[i]);
    }
  });
}

}  // namespace switchglu::cpu
