#pragma once

// The end of a warp's share of a tile: two strips, of which the second or both may lie past the
// matrix, by the job's tokens.
//
// float16 results are written in the hope that none has or needs an exponent. Where that fails, a
// *careful* pass writes them again.

#include <cstdint>
#include <type_traits>

#include "cuda/decode.cuh"
#include "cuda/epilogue.cuh"
#include "cuda/notice.cuh"

namespace switchglu::cuda {

/// `Sums` has
///   kTiles                         of 8 tokens, in a batch
///   kRounds                        whether the kernel serves `Epilogue::kRound`
///   gains(strip)                   the factors by which the sums of a lane's rows are too small
///   for_each_batch<kHot>(finish)   calls `finish(first token, sum)`, unrolled only if it is hot
/// and `sum(strip, i)` has four for each tile, as `mma` lays them out.
template <class X, class Sums>
class ShareEpilogue {
 public:
  __device__ ShareEpilogue(const Product& product, const Assignment& tile, int share)
      : product_(product),
        tile_(tile),
        column_(warp_strip(product, share, 0) * kStripRows + lane_index() / 4 * 2) {
#pragma unroll
    for (int which = 0; which < kWarpStrips; ++which) {
      const int strip = warp_strip(product, share, which);
      if (strip >= product.layout.strips) break;
      ++strips_;
      terms_[which] = {product.matrices[which], product.layout, tile.expert,
                       strip * kStripRows + column_ % kStripRows};
    }
  }

  __device__ __forceinline__ void run(const Sums& sums) {
    if (strips_ == 0) return;
    const Epilogue epilogue = product_.epilogue;
    if (epilogue == Epilogue::kStore) return write_y(sums);
    if (epilogue != Epilogue::kActivate && epilogue != Epilogue::kRound) {
      return write_weighed<float, true>(sums, product_.floats);
    }
    if (!kHasExponents<X> || !tile_.is_scaled) write_hidden<false>(sums);
    if constexpr (kHasExponents<X>) {
      const bool overflowed = magnitude(largest_.floats()) >= exp2_of(kFloat16Exponent);
      if (__any_sync(ptx::kWholeWarp, overflowed || tile_.is_scaled)) write_hidden<true>(sums);
    }
  }

 private:
  static constexpr int kCount = 2 * Sums::kTiles;

  /// This lane's tokens of a batch.
  struct Batch {
    int rows[kCount];
    float scores[kCount];
    float2 values[kWarpStrips][kCount];
  };

  /// This lane's column of some rows in the workspace.
  template <class T>
  struct Column {
    std::byte* first;
    unsigned pitch;

    __device__ Couple<T>* at(unsigned row) const {
      return reinterpret_cast<Couple<T>*>(first + std::uint64_t{row} * pitch);
    }
  };

  template <class T>
  __device__ Column<T> column_in(void* rows) const {
    Column<T> column{static_cast<std::byte*>(rows) + column_ * sizeof(T),
                     static_cast<unsigned>(product_.layout.padded_rows() * sizeof(T))};
    ptx::keep(column.first), ptx::keep(column.pitch);
    return column;
  }

  template <bool kCareful, class Finish>
  __device__ __forceinline__ void for_each_batch(const Sums& sums, const Finish& finish) const {
    sums.template for_each_batch<!kCareful>([&](int first, const auto& sum) SWITCHGLU_INLINED {
      Batch batch;
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int token = first + i / 2 * kTokenTile + threadIdx.x % 4 * 2 + i % 2;
        const float gain = exp2_of(kCareful && kHasExponents<X> ? tile_.exponents[token] : 0);
        const int at = i / 2 * 4 + i % 2;
        batch.rows[i] = tile_.tokens[token].output;
        batch.scores[i] = tile_.tokens[token].score;
#pragma unroll
        for (int which = 0; which < kWarpStrips; ++which) {
          batch.values[which][i] = terms_[which].apply({sum(which, at), sum(which, at + 2)},
                                                       times(sums.gains(which), {gain, gain}));
        }
      }
      finish(batch);
    });
  }

  template <bool kCareful, class T>
  __device__ __forceinline__ void write(const Column<T>& to, Batch& batch, int which) {
    if (kCareful && which < strips_) {
      fit_hidden<T, 4>(product_.hidden, product_.layout.padded_rows(), column_ + which * kStripRows,
                       batch.rows, batch.values[which]);
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const bool wanted = batch.rows[i] != Token::kAbsent && (which == 0 || strips_ > 1);
      const auto couple = couple_of<T>(batch.values[which][i].x, batch.values[which][i].y);
      ptx::store_if(wanted, to.at(batch.rows[i]) + which * kStripRows / 2, couple);
      if constexpr (kHasExponents<T> && !kCareful) {
        if (wanted) largest_ = Half<T>::larger_magnitude(largest_.bits, couple.bits);
      }
    }
  }

  template <bool kCareful>
  __device__ __forceinline__ void write_hidden(const Sums& sums) {
    if constexpr (Sums::kRounds) {
      if (product_.epilogue == Epilogue::kRound) {
        return write_weighed<X, kCareful>(sums, product_.hidden.data);
      }
    }
    const Column<X> to = column_in<X>(product_.hidden.data);
    const Activation activation = product_.activation;
    for_each_batch<kCareful>(sums, [&](Batch& batch) SWITCHGLU_INLINED {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        batch.values[0][i] = activate(activation, batch.values[0][i], batch.values[1][i]);
      }
      write<kCareful>(to, batch, 0);
    });
  }

  template <class T, bool kCareful>
  __device__ __forceinline__ void write_weighed(const Sums& sums, void* rows) {
    const Column<T> to = column_in<T>(rows);
    for_each_batch<kCareful>(sums, [&](Batch& batch) SWITCHGLU_INLINED {
#pragma unroll
      for (int which = 0; which < kWarpStrips; ++which) {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          batch.values[which][i] =
              times(batch.values[which][i], {batch.scores[i], batch.scores[i]});
        }
        write<kCareful>(to, batch, which);
      }
    });
  }

  __device__ __forceinline__ void write_y(const Sums& sums) const {
    for_each_batch<true>(sums, [&](const Batch& batch) SWITCHGLU_INLINED {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (batch.rows[i] == Token::kAbsent) continue;
#pragma unroll
        for (int which = 0; which < kWarpStrips; ++which) {
          store<X>(product_.y, product_.layout.rows, batch.rows[i], column_ + which * kStripRows,
                   batch.values[which][i]);
        }
      }
    });
  }

  const Product& product_;
  const Assignment& tile_;
  const int column_;  ///< of the results, for this lane's first row of weights
  int strips_ = 0;    ///< that exist
  RowTerms terms_[kWarpStrips];
  Couple<Float16> largest_{};  ///< magnitudes that the hopeful pass wrote
};

}  // namespace switchglu::cuda
