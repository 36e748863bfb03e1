#pragma once

// What becomes of the accumulators. A lane holds two neighbouring outputs of each of its tokens.

#include <cstdint>

#include "cuda/dequant/codes.cuh"
#include "cuda/pipeline/scheduler.cuh"
#include "ops/activation.h"

namespace switchglu::cuda {

__device__ inline float2 activate(const Activation& activation, float2 gate, float2 up) {
  const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
  const GateForm<float> form(activation);
  return {form(gate.x, up.x, sigmoid), form(gate.y, up.y, sigmoid)};
}

/// NaN passes through.
__device__ inline float2 squared_relu(float2 up) {
  return times(up, {fmaxf(up.x, 0), fmaxf(up.y, 0)});
}

/// A matrix's global scale and two rows' learned biases.
struct ScaleAndBias {
  float scale = 1;
  float2 bias = {};

  ScaleAndBias() = default;
  __device__ ScaleAndBias(const WeightParts& weights, int expert, int row) {
    if (expert == kNoId) return;
    if (weights.global_scale != nullptr) scale = *weights.of_expert(weights.global_scale, expert);
    if (weights.biases != nullptr) {
      bias = *reinterpret_cast<const float2*>(weights.of_expert(weights.biases, expert) + row);
    }
  }

  /// `sums` are too small by `row_scales`.
  __device__ float2 apply(float2 sums, float2 row_scales) const {
    return {fmaf(sums.x, scale * row_scales.x, bias.x), fmaf(sums.y, scale * row_scales.y, bias.y)};
  }
};

/// The caller's `y` has neither padding nor any alignment beyond its elements'.
template <class X>
__device__ void store(void* y, int columns, int row, int column, float2 values) {
  X* out = static_cast<X*>(y) + std::int64_t{row} * columns;
  if (column < columns) out[column] = from_float<X>(values.x);
  if (column + 1 < columns) out[column + 1] = from_float<X>(values.y);
}

/// The epilogue of a grouped GEMM's warp tile: two N-tiles, of which the second or both may lie
/// past the matrix, by the M-tile's tokens. A fast pass writes float16 results as if none had or
/// needed an exponent. Where one does, a checked pass writes them again.
///
/// `Consumer` holds the accumulators, and has these members:
///   kBatchMmas                     how many times 8 tokens are in a batch
///   kIsPrefill                     whether the kernel serves `Epilogue::kScaleRounded`
///   kScalesInputs                  whether every token was scaled by its exponent, to fit FP8
///   row_scales(n_tile)             the factors by which a lane's two rows are too small
///   for_each_batch<kHot>(finish)   calls `finish(first token, sum)`, unrolled only if `kHot`
/// `sum(n_tile, i)` gives four accumulators for each 8 tokens, as `mma` lays them out.
template <class X, class Consumer>
class WarpEpilogue {
 public:
  __device__ WarpEpilogue(const GemmParams& gemm, const WorkTile& tile, int warp_tile)
      : gemm_(gemm),
        tile_(tile),
        column_(n_tile_of(gemm, warp_tile, 0) * kTileN + lane_index() / 4 * 2) {
#pragma unroll
    for (int which = 0; which < kWarpNTiles; ++which) {
      const int n_tile = n_tile_of(gemm, warp_tile, which);
      if (n_tile >= gemm.layout.n_tiles) break;
      ++n_tiles_;
      scale_and_bias_[which] = {gemm.weights[which], tile.expert,
                                n_tile * kTileN + column_ % kTileN};
    }
  }

  __device__ __forceinline__ void run(const Consumer& sums) {
    if (n_tiles_ == 0) return;
    const Epilogue epilogue = gemm_.epilogue;
    if (epilogue == Epilogue::kStore) return write_y(sums);
    if (epilogue == Epilogue::kSquareRelu) return write_squared_relu(sums);
    if (epilogue != Epilogue::kActivate && epilogue != Epilogue::kScaleRounded) {
      return write_scaled<float, true>(sums, gemm_.floats);
    }
    if (!kHasExponents<X> || !tile_.has_exponents) write_intermediate<false>(sums);
    if constexpr (kHasExponents<X>) {
      const bool overflowed = magnitude(largest_.floats()) >= exp2_of(kFloat16Exponent);
      if (__any_sync(ptx::kFullMask, overflowed || tile_.has_exponents))
        write_intermediate<true>(sums);
    }
  }

 private:
  static constexpr int kCount = 2 * Consumer::kBatchMmas;

  /// This lane's part of a batch of tokens.
  struct Batch {
    int rows[kCount];
    float scores[kCount];
    float2 values[kWarpNTiles][kCount];
  };

  /// This lane's column of some rows in the workspace.
  template <class T>
  struct Column {
    std::byte* first;
    unsigned stride;

    __device__ Packed2<T>* at(unsigned row) const {
      return reinterpret_cast<Packed2<T>*>(first + std::uint64_t{row} * stride);
    }
  };

  template <class T>
  __device__ Column<T> column_in(void* rows) const {
    Column<T> column{static_cast<std::byte*>(rows) + column_ * sizeof(T),
                     static_cast<unsigned>(gemm_.layout.padded_n() * sizeof(T))};
    ptx::keep_in_register(column.first), ptx::keep_in_register(column.stride);
    return column;
  }

  template <bool kChecked, class Finish>
  __device__ __forceinline__ void for_each_batch(const Consumer& sums, const Finish& finish) const {
    sums.template for_each_batch<!kChecked>(
        [&](int first, const auto& sum) SWITCHGLU_INLINE_LAMBDA {
          Batch batch;
#pragma unroll
          for (int i = 0; i < kCount; ++i) {
            const int token = first + i / 2 * kMmaTokens + threadIdx.x % 4 * 2 + i % 2;
            const float input_scale =
                exp2_of(kChecked && kHasExponents<X> ? tile_.exponents[token] : 0);
            const int at = i / 2 * 4 + i % 2;
            batch.rows[i] = tile_.tokens[token].output;
            batch.scores[i] = tile_.tokens[token].score;
#pragma unroll
            for (int which = 0; which < kWarpNTiles; ++which) {
              float2 values{sum(which, at), sum(which, at + 2)};
              if constexpr (Consumer::kScalesInputs) {
                const float fp8_scale = exp2_of(tile_.exponents[token]);
                values = times(values, {fp8_scale, fp8_scale});
              }
              batch.values[which][i] = scale_and_bias_[which].apply(
                  values, times(sums.row_scales(which), {input_scale, input_scale}));
            }
          }
          finish(batch);
        });
  }

  template <bool kChecked, class T>
  __device__ __forceinline__ void write(const Column<T>& to, Batch& batch, int which) {
    if (kChecked && which < n_tiles_) {
      fit_intermediate<T, 4>(gemm_.intermediate, gemm_.layout.padded_n(), column_ + which * kTileN,
                             batch.rows, batch.values[which]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool wanted = batch.rows[i] != TileToken::kAbsent && (which == 0 || n_tiles_ > 1);
      const auto pair = pack2<T>(batch.values[which][i].x, batch.values[which][i].y);
      ptx::store_if(wanted, to.at(batch.rows[i]) + which * kTileN / 2, pair);
      if constexpr (kHasExponents<T> && !kChecked) {
        if (wanted) largest_ = HalfOps<T>::larger_magnitude(largest_.bits, pair.bits);
      }
    }
  }

  template <bool kChecked>
  __device__ __forceinline__ void write_intermediate(const Consumer& sums) {
    if constexpr (Consumer::kIsPrefill) {
      if (gemm_.epilogue == Epilogue::kScaleRounded) {
        return write_scaled<X, kChecked>(sums, gemm_.intermediate.data);
      }
    }
    // As a constant, plain SwiGLU takes half the instructions of the general form.
    if (!kChecked && Consumer::kIsPrefill && gemm_.activation.kind == Activation::Kind::kSwiGLU) {
      return write_activated<kChecked>(sums, {});
    }
    write_activated<kChecked>(sums, gemm_.activation);
  }

  template <bool kChecked>
  __device__ __forceinline__ void write_activated(const Consumer& sums, Activation activation) {
    const Column<X> to = column_in<X>(gemm_.intermediate.data);
    for_each_batch<kChecked>(sums, [&](Batch& batch) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        batch.values[0][i] = activate(activation, batch.values[0][i], batch.values[1][i]);
      }
      write<kChecked>(to, batch, 0);
    });
  }

  __device__ __forceinline__ void write_squared_relu(const Consumer& sums) {
    const Column<X> to = column_in<X>(gemm_.intermediate.data);
    for_each_batch<true>(sums, [&](Batch& batch) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
      for (int which = 0; which < kWarpNTiles; ++which) {
#pragma unroll
        for (float2& values : batch.values[which]) values = squared_relu(values);
        write<true>(to, batch, which);
      }
    });
  }

  template <class T, bool kChecked>
  __device__ __forceinline__ void write_scaled(const Consumer& sums, void* rows) {
    const Column<T> to = column_in<T>(rows);
    for_each_batch<kChecked>(sums, [&](Batch& batch) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
      for (int which = 0; which < kWarpNTiles; ++which) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          batch.values[which][i] =
              times(batch.values[which][i], {batch.scores[i], batch.scores[i]});
        }
        write<kChecked>(to, batch, which);
      }
    });
  }

  __device__ __forceinline__ void write_y(const Consumer& sums) const {
    for_each_batch<true>(sums, [&](const Batch& batch) SWITCHGLU_INLINE_LAMBDA {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (batch.rows[i] == TileToken::kAbsent) continue;
#pragma unroll
        for (int which = 0; which < kWarpNTiles; ++which) {
          store<X>(gemm_.y, gemm_.layout.n, batch.rows[i], column_ + which * kTileN,
                   batch.values[which][i]);
        }
      }
    });
  }

  const GemmParams& gemm_;
  const WorkTile& tile_;
  const int column_;  ///< of the results, for this lane's first row of weights
  int n_tiles_ = 0;   ///< that exist
  ScaleAndBias scale_and_bias_[kWarpNTiles];
  Packed2<Float16> largest_{};  ///< magnitudes that the fast pass wrote
};

}  // namespace switchglu::cuda
