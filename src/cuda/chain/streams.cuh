#pragma once

// A hyper-connection in a chain of one token. See ops/hyper_connection.h.
//
//     the GEMV before   `InjectedResult`: adds to each stream, and hands it on times its weights
//     kReduce           a part for each stream, times the 1 / rms that its x lacks
//                       `activate_low_rank`: every block adds the parts, and activates them
//     kExpand           `MixedResult`: a task has the same 16 columns' gates of all the streams

#include "cuda/chain/results.cuh"

namespace switchglu::cuda::chain {

inline constexpr int kStreams = ChainStreams::kCount;

/// The same thread has these columns of the output projection and of down, so it alone reads and
/// writes them in the residual.
class InjectedResult {
 public:
  __device__ InjectedResult(const ChainParams& chain, const ChainGemv& gemv,
                            const ResultPlace& place)
      : sums_{place.sums, place.exists ? gemv.task_items.value : 0},
        gemv_(gemv),
        column_(place.column) {
    if (!place.exists) return;
    const DeferredNorm& norm = gemv.norm;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      residual_[stream] = *reinterpret_cast<const float2*>(norm.residual + at(stream));
      weights_[stream] = *reinterpret_cast<const float2*>(norm.weights + at(stream));
    }
    linear_ = scale_and_bias_of(chain, gemv, column_);
  }

  /// A whole warp calls this.
  __device__ __forceinline__ void finish() const {
    const float2 y = linear_.apply(sums_.add(), {1, 1});
    const bool exists = sums_.count > 0;
    float2 values[kStreams];
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float injection = storage.injections[stream];
      values[stream] = {fmaf(injection, y.x, residual_[stream].x),
                        fmaf(injection, y.y, residual_[stream].y)};
      const float2 x = times(values[stream], weights_[stream]);
      if (exists)
        ptx::store_relaxed(static_cast<Packed2<X>*>(gemv_.y) + at(stream) / 2, pack2<X>(x.x, x.y));
    }
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float squares = sum_of_squares(values[stream]);
      if (!exists) continue;
      if (column_ % kTileN == 0)
        ptx::store_relaxed(gemv_.norm.squares + at(stream) / kTileN, squares);
      *reinterpret_cast<float2*>(gemv_.norm.residual + at(stream)) = values[stream];
    }
  }

 private:
  __device__ unsigned at(int stream) const { return stream * gemv_.norm.columns + column_; }

  ItemSums<6> sums_;
  const ChainGemv& gemv_;
  unsigned column_;
  float2 residual_[kStreams] = {}, weights_[kStreams] = {};
  ScaleAndBias linear_;
};

/// Writes the x of `expand` to shared memory, with zeros after it, and the injections. `rank` is
/// among the epilogue's threads.
__device__ __forceinline__ void activate_low_rank(const ChainParams& chain, const ChainGemv& reduce,
                                                  const ChainGemv& expand, int rank) {
  // A thread takes four columns. The four from `low_rank` on are the injections' logits.
  static_assert(kStreams == 4);
  const int low_rank = expand.layout.k;
  const int x_columns = expand.x_stride / sizeof(X);
#pragma unroll 1
  for (int column = 4 * rank; column <= x_columns; column += 4 * Shape::kEpilogueThreads) {
    const float4 sums =
        gather_parts<kStreams>(static_cast<const uint4*>(reduce.y) + column / 4,
                               reduce.y_stride / 4, column <= low_rank ? kStreams : 0);
    float values[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (float& value : values) {
      value /= kStreams;
      value = (column < low_rank ? value : 0) * ptx::sigmoid(value);
    }
    if (column < x_columns) {
      *ptx::shared<uint2>(dynamic_address(chunk_offset(column / 8) + column % 8 * sizeof(X))) = {
          pack2<X>(values[0], values[1]).bits, pack2<X>(values[2], values[3]).bits};
    }
    if (column != low_rank) continue;
    const float logits[] = {sums.x, sums.y, sums.z, sums.w};
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float injection = 2 * ptx::sigmoid(logits[stream] / kStreams);
      storage.injections[stream] = injection;
      if (blockIdx.x == 0) chain.injections[stream] = injection;
    }
  }
}

class MixedResult {
 public:
  __device__ MixedResult(const ChainParams& /*chain*/, const ChainGemv& gemv,
                         const ResultPlace& place)
      : sums_{place.sums, place.exists ? gemv.splits.value : 0},
        y_(static_cast<Packed2<X>*>(gemv.y) + place.column / 2) {
    if (!place.exists) return;
    constexpr int kChunkColumns = Shape::kChunkBytes / sizeof(X);
    const auto* x = reinterpret_cast<const uint4*>(gemv.x) + place.column / kChunkColumns;
    uint4 chunks[kStreams];
#pragma unroll
    for (uint4& chunk : chunks) chunk = pending_if(true);
    poll(chunks, [&](int stream) { return x + stream * gemv.x_group_stride / Shape::kChunkBytes; });
    const int pair = place.column % kChunkColumns / 2;
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const auto [a, b, c, d] = chunks[stream];
      const float share = storage.stream_scales[stream] / kStreams;
      const Packed2<X> own{pair < 2 ? (pair == 0 ? a : b) : (pair == 2 ? c : d)};
      terms_[stream] = times(own.floats(), {share, share});
    }
    scale_ = ScaleAndBias(gemv.weights[0], 0, place.column).scale;
  }

  __device__ __forceinline__ void finish() const {
    float2 mean{};
#pragma unroll
    for (int stream = 0; stream < kStreams; ++stream) {
      const float2 gates =
          ItemSums<2>{sums_.first + stream * sums_.count * kSumsBytes, sums_.count}.add();
      mean = {fmaf(ptx::sigmoid(scale_ * gates.x), terms_[stream].x, mean.x),
              fmaf(ptx::sigmoid(scale_ * gates.y), terms_[stream].y, mean.y)};
    }
    if (sums_.count > 0) ptx::store_relaxed(y_, pack2<X>(mean.x, mean.y));
  }

 private:
  ItemSums<2> sums_;  ///< of the first stream
  Packed2<X>* y_;
  float2 terms_[kStreams] = {};  ///< the normalized streams, over their number
  float scale_ = 1;
};

}  // namespace switchglu::cuda::chain
