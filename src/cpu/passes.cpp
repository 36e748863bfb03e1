#include "cpu/passes.h"

#include "core/floats.h"

namespace switchglu::cpu {

bool is_worth_threads(int pairs, const MatrixSpec& spec) {
  constexpr std::int64_t kLeastWeights = std::int64_t{1} << 16;
  return pairs * spec.rows * spec.columns >= kLeastWeights;
}

void prepare(const Call& call, Batches& batches, const Product& product) {
#pragma omp single nowait
  batches.sort(call.routing);
  stage_x(call, product);
}

void stage_x(const Call& call, const Product& product) {
  const int rows = call.x_per_pair ? call.routing.pairs() : call.routing.tokens;
#pragma omp for schedule(guided)
  for (int row = 0; row < rows; ++row) product.stage(call.x, call.dtype, row, row);
}

void write_y(const Call& call, DType y_type, const Layout& layout, int row, int block,
             const BlockRow& values) {
  const int count = layout.rows_in(block);
  visit_float(y_type, [&]<class T>(T) {
    T* y = static_cast<T*>(call.y) + std::int64_t{row} * layout.rows +
           std::int64_t{block} * kBlockRows;
    for (int i = 0; i < count; ++i) y[i] = from_float<T>(values[i]);
  });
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
  for_each_block(dealer, batches, layout.blocks, [&](const Batch& batch, int block) {
    BatchRows outputs;
    product.multiply(batch, block, outputs.data());
    for (int i = 0; i < batch.count; ++i) {
      write_y(call, y_type, layout, batch.pairs[i], block, outputs[i]);
    }
  });
}

}  // namespace switchglu::cpu
