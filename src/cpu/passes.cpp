#include "cpu/passes.h"

#include <algorithm>

#include "core/arithmetic.h"
#include "core/floats.h"

namespace switchglu::cpu {
namespace {

void write_tiles(const Call& call, DType y_type, const Layout& layout, int row, int first,
                 int tiles, const BlockRow& values) {
  const int column = first * kTileRows;
  const int count = std::min(tiles * kTileRows, layout.rows - column);
  visit_float(y_type, [&]<class T>(T) {
    T* y = static_cast<T*>(call.y) + std::int64_t{row} * layout.rows + column;
    for (int i = 0; i < count; ++i) y[i] = from_float<T>(values[i]);
  });
}

}  // namespace

bool is_worth_threads(int pairs, const MatrixSpec& spec) {
  constexpr std::int64_t kLeastWeights = std::int64_t{1} << 16;
  return pairs * spec.rows * spec.columns >= kLeastWeights;
}

void stage_x(const Call& call, const void* x, const Product& product) {
  const int rows = call.x_per_pair ? call.routing.pairs() : call.routing.tokens;
#pragma omp for schedule(guided)
  for (int row = 0; row < rows; ++row) product.stage(x, call.dtype, row, row);
}

void write_y(const Call& call, DType y_type, const Layout& layout, int row, int block,
             const BlockRow& values) {
  write_tiles(call, y_type, layout, row, block * kBlockTiles, kBlockTiles, values);
}

void multiply_into_y(Dealer& dealer, const Call& call, DType y_type, const Batches& batches,
                     const Product& product) {
  const Layout& layout = product.layout();
#pragma omp for schedule(static) nowait
  for (int pair = 0; pair < call.routing.pairs(); ++pair) {
    if (call.routing.expert(pair) != Routing::kNoExpert) continue;
    for (int block = 0; block < layout.blocks; ++block) {
      write_y(call, y_type, layout, pair, block, {});
    }
  }
  // A router has too few blocks for many threads, and one core cannot read them quickly.
  const std::int64_t all_tiles = std::ssize(batches.all()) * layout.tiles;
  const auto tiles = static_cast<int>(
      std::clamp<std::int64_t>(ceil_div(all_tiles, dealer.threads()), 1, kBlockTiles));
  deal_blocks(dealer, batches, ceil_div(layout.tiles, tiles), [&](const Batch& batch, int part) {
    BatchRows outputs;
    product.multiply_tiles(batch, part * tiles, tiles, outputs.data());
    for (int i = 0; i < batch.count; ++i) {
      write_tiles(call, y_type, layout, batch.pairs[i], part * tiles, tiles, outputs[i]);
    }
  });
}

}  // namespace switchglu::cpu
