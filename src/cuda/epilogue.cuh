#pragma once

// What becomes of a strip's sums. A lane holds a couple of neighbouring rows for one pair.

#include <cstdint>

#include "cuda/hidden.cuh"
#include "cuda/product.h"

namespace switchglu::cuda {

/// A matrix's global scale and two rows' learned biases. Kernels load them before their main loop,
/// which hides the latency.
struct RowTerms {
  float scale = 1;
  float2 bias = {};

  RowTerms() = default;
  __device__ RowTerms(const Matrix& matrix, const Layout& layout, int expert, int row) {
    if (expert == Routing::kNoExpert) return;
    if (matrix.global_scales != nullptr) scale = matrix.global_scales[expert];
    if (matrix.biases != nullptr) {
      bias = *reinterpret_cast<const float2*>(matrix.biases + expert * layout.padded_rows() + row);
    }
  }

  /// `exponent` is that of the input row.
  __device__ float2 apply(float even, float odd, int exponent) const {
    const float factor = scale * exp2_of(exponent);
    return {fmaf(even, factor, bias.x), fmaf(odd, factor, bias.y)};
  }
};

__device__ inline std::int64_t couple_at(const Layout& layout, int pair, int row) {
  return std::int64_t{pair} * (layout.strips * kStripRows / 2) + (row >> 1);
}

/// The caller's `y` has neither padding nor any alignment beyond its elements'.
template <class X>
__device__ void store(void* y, int rows, int y_row, int row, float2 values) {
  X* out = static_cast<X*>(y) + std::int64_t{y_row} * rows;
  if (row < rows) out[row] = from_float<X>(values.x);
  if (row + 1 < rows) out[row + 1] = from_float<X>(values.y);
}

/// Strip `which` of the two that make up share number `share` of a job: the same strip of gate and
/// up, or neighbours in one matrix.
__device__ inline int warp_strip(const Product& product, int share, int which) {
  return product.epilogue == Epilogue::kActivate ? share : 2 * share + which;
}

/// This lane's rows in a warp's two strips.
struct StripPair {
  int rows[2];
  bool exists[2];
  RowTerms terms[2];

  __device__ StripPair(const Product& product, int expert, int share) {
#pragma unroll
    for (int which = 0; which < 2; ++which) {
      rows[which] =
          warp_strip(product, share, which) * kStripRows + threadIdx.x % kWarpSize / 4 * 2;
      exists[which] = rows[which] < product.layout.padded_rows();
      if (exists[which])
        terms[which] = {product.matrices[which], product.layout, expert, rows[which]};
    }
  }
};

/// Where one token's results go.
struct Destination {
  int row;
  int exponent;  ///< of its input
  float score;
};

/// Finishes a warp's sums for `count` tokens. Every lane calls `destination(token)` at once.
/// Returns whether this lane had to scale any float16 hidden values.
template <class X, int kTiles, class DestinationOf>
__device__ bool finish_strips(const Product& product, const StripPair& strips,
                              const float (&sums)[2][kTiles][4], int count,
                              const DestinationOf& destination) {
  const Layout& layout = product.layout;
  const auto for_each_token = [&](const auto& finish) {
#pragma unroll
    for (int i = 0; i < 2 * kTiles; ++i) {
      if (i % 2 == 0 && i > 0 && i / 2 * kTokenTile >= count) break;
      const int token = i / 2 * kTokenTile + threadIdx.x % 4 * 2 + i % 2;
      const Destination to = destination(min(token, count - 1));
      const auto values = [&](int which) {
        return strips.terms[which].apply(sums[which][i / 2][i % 2], sums[which][i / 2][i % 2 + 2],
                                         to.exponent);
      };
      finish(to, token < count && strips.exists[0], token < count && strips.exists[1], values(0),
             values(1));
    }
  };

  const int first = strips.rows[0];
  bool overflowed = false;
  if (product.epilogue == Epilogue::kActivate) {
    for_each_token([&](const Destination& to, bool wanted, bool, float2 gate, float2 up) {
      overflowed |= store_hidden<X, 4>(product.hidden, couple_at(layout, to.row, first),
                                       activate(product.activation, gate, up), wanted);
    });
  } else if (product.epilogue == Epilogue::kRound) {
    for_each_token([&](const Destination& to, bool want_a, bool want_b, float2 a, float2 b) {
      const std::int64_t couple = couple_at(layout, to.row, first);
      store_hidden<X, 4>(product.hidden, couple, a, want_a);
      store_hidden<X, 4>(product.hidden, couple + kStripRows / 2, b, want_b);
    });
  } else if (product.epilogue == Epilogue::kStore) {
    for_each_token([&](const Destination& to, bool want_a, bool want_b, float2 a, float2 b) {
      if (want_a) store<X>(product.y, layout.rows, to.row, first, a);
      if (want_b) store<X>(product.y, layout.rows, to.row, first + kStripRows, b);
    });
  } else {
    for_each_token([&](const Destination& to, bool want_a, bool want_b, float2 a, float2 b) {
      float2* out = reinterpret_cast<float2*>(product.floats) + couple_at(layout, to.row, first);
      if (want_a) out[0] = {to.score * a.x, to.score * a.y};
      if (want_b) out[kStripRows / 2] = {to.score * b.x, to.score * b.y};
    });
  }
  return overflowed;
}

}  // namespace switchglu::cuda
