#include "backend/residual.h"

#include <array>
#include <cmath>
#include <numeric>

#include "cpu/parallel.h"
#include "cpu/paths.h"

namespace switchglu::cpu {
namespace {

constexpr int kWorthThreads = 1 << 15;  // elements

template <class X>
void normalize(const Norm& norm, int row) {
  const int columns = norm.columns;
  float* residual = norm.residual + norm.first_of(row);
  if (norm.term != nullptr) {
    const X* term = static_cast<const X*>(norm.term) + norm.first_of(row);
    const float scale = norm.term_scale;
#pragma omp simd
    for (int i = 0; i < columns; ++i) residual[i] += scale * to_float(term[i]);
  }
  std::array<float, kResidualRun> squares{};
  for (const float* run = residual; run < residual + columns; run += kResidualRun) {
    for (int i = 0; i < kResidualRun; ++i) squares[i] += run[i] * run[i];
  }
  const float mean =
      std::accumulate(squares.begin(), squares.end(), 0.0F) / static_cast<float>(columns);
  const float gain = 1 / std::sqrt(mean + norm.epsilon);
  const float* weights = norm.weights;
  X* y = static_cast<X*>(norm.y) + std::int64_t{row} * columns;
#pragma omp simd
  for (int i = 0; i < columns; ++i) y[i] = from_float<X>(residual[i] * gain * weights[i]);
}

}  // namespace

void run_embedding(const Embedding& embedding) {
  const int runs = embedding.tokens * embedding.row_runs();
  visit_codec(embedding.table.format, [&]<class Codec>(Codec) {
    parallel_for(runs * kResidualRun > kWorthThreads, runs,
                 [&](int run) { embedding.write<Codec>(run); });
  });
}

void run_norm(const Norm& norm) {
  visit_float(norm.dtype, [&]<class X>(X) {
    parallel_for(norm.count * norm.columns > kWorthThreads, norm.count,
                 [&](int row) { normalize<X>(norm, row); });
  });
}

}  // namespace switchglu::cpu
