#pragma once

// What a chain's epilogue makes of each GEMV's sums.
//
// A *result* is a task's 16 outputs for one token, of which each of eight threads owns two. Every
// instruction after the last sum delays the whole GPU by about 3 ns. So a result's constructor
// works out its addresses, and loads all else, while the consumers still multiply.

#include "cuda/chain/misses.cuh"
#include "cuda/gemm/epilogue.cuh"

namespace switchglu::cuda::chain {

inline constexpr int kResultThreads = kTileN / 2;

/// A thread's place in a result.
struct ResultPlace {
  __device__ ResultPlace(const ChainParams& chain, const ChainGemv& gemv, const BlockWork& work,
                         int index, int pair)
      : exists(index < work.tasks * gemv.task_tokens.value) {
    const BlockWork::Task task = work.task(gemv, gemv.task_tokens.quotient(index));
    token = work.group + gemv.task_tokens.remainder(index);
    variant = task.variant;
    column = task.n_tile * kTileN + 2 * pair;
    at = (token * gemv.n_tile_tasks.value + variant) * gemv.y_stride + column;
    sums = dynamic_address(chain.sums_start + index * gemv.task_items.value * kSumsBytes +
                           pair * sizeof(float2));
  }

  /// Writes the zeros after a row in the exchange, if this is its last result.
  __device__ void pad(const ChainGemv& gemv) const {
    if (!exists || column + kTileN < gemv.layout.n) return;
#pragma unroll 1
    for (int past = kTileN; column + past < gemv.y_stride; past += kTileN)
      ptx::store_relaxed(static_cast<Packed2<X>*>(gemv.y) + (at + past) / 2, Packed2<X>{});
  }

  bool exists;
  int token, variant, column;
  unsigned at;  ///< in y
  std::uint32_t sums;
};

/// The sums of `count` items, of which there are seldom more than `kUsual`.
template <int kUsual>
struct ItemSums {
  std::uint32_t first;
  int count;

  __device__ __forceinline__ float2 add() const {
    const auto term = [&](int item) { return *ptx::shared<float2>(first + item * kSumsBytes); };
    float2 terms[kUsual] = {};
#pragma unroll
    for (int i = 0; i < kUsual; ++i) {
      if (i < count) terms[i] = term(i);
    }
#pragma unroll
    for (int step = 1; step < kUsual; step *= 2) {
#pragma unroll
      for (int i = 0; i + step < kUsual; i += 2 * step) terms[i] = plus(terms[i], terms[i + step]);
    }
#pragma unroll 1
    for (int item = kUsual; item < count; ++item) terms[0] = plus(terms[0], term(item));
    return terms[0];
  }

 private:
  __device__ static float2 plus(float2 a, float2 b) { return {a.x + b.x, a.y + b.y}; }
};

/// Returns the scale and the bias of a GEMV of the residual's width. Down's scales are in its sums.
__device__ inline ScaleAndBias scale_and_bias_of(const ChainParams& chain, const ChainGemv& gemv,
                                                 int column) {
  if (gemv.role != ChainGemv::kDown) return {gemv.weights[0], 0, column};
  ScaleAndBias all;
  if (chain.cache && storage.misses > 0) all.bias = host_result(chain, column);
  if (gemv.weights[0].biases == nullptr) return all;
#pragma unroll 4
  for (int k = 0; k < chain.gemvs[ChainGemv::kGateUp].n_tile_tasks.value; ++k) {
    const float2 bias = ScaleAndBias(gemv.weights[0], storage.ids[k], column).bias;
    all.bias = {fmaf(storage.scores[k], bias.x, all.bias.x),
                fmaf(storage.scores[k], bias.y, all.bias.y)};
  }
  return all;
}

/// Returns the sum of a result's squares. A whole warp calls this.
__device__ __forceinline__ float sum_of_squares(float2 values) {
  float squares = values.x * values.x + values.y * values.y;
#pragma unroll
  for (int distance = 1; distance < kResultThreads; distance *= 2)
    squares += __shfl_xor_sync(ptx::kFullMask, squares, distance);
  return squares;
}

/// Adds a result to the residual, as the first half of a `DeferredNorm`.
class NormResult {
 public:
  __device__ NormResult(const ChainParams& chain, const ChainGemv& gemv, const ResultPlace& place)
      : sums_{place.sums, place.exists ? gemv.task_items.value : 0},
        x_(static_cast<Packed2<X>*>(gemv.y) + place.at / 2) {
    const DeferredNorm& norm = gemv.norm;
    const unsigned at = place.token * norm.columns + place.column;
    residual_ = reinterpret_cast<float2*>(norm.residual + at);
    squares_ = place.exists && place.column % kTileN == 0 ? norm.squares + at / kTileN : nullptr;
    if (!place.exists) return;
    place.pad(gemv);
    weights_ = *reinterpret_cast<const float2*>(norm.weights + place.column);
    const auto [scale, bias] = scale_and_bias_of(chain, gemv, place.column);
    const auto* from = reinterpret_cast<const uint2*>(gemv.residual + at);
    const uint2 before = gemv.role == ChainGemv::kDown ? poll(from) : *from;
    linear_.scale = norm.y_scale * scale;
    linear_.bias = {fmaf(norm.y_scale, bias.x, float_from_bits(before.x)),
                    fmaf(norm.y_scale, bias.y, float_from_bits(before.y))};
  }

  /// A whole warp calls this.
  __device__ __forceinline__ void finish() const {
    const float2 values = linear_.apply(sums_.add(), {1, 1});
    if (sums_.count > 0) {
      ptx::store_relaxed(x_, pack2<X>(values.x * weights_.x, values.y * weights_.y));
      ptx::store_relaxed(residual_, values);
    }
    const float squares = sum_of_squares(values);
    if (squares_ != nullptr) ptx::store_relaxed(squares_, squares);
  }

 private:
  ItemSums<12> sums_;
  Packed2<X>* x_;
  float2* residual_;
  float* squares_;
  float2 weights_{};
  ScaleAndBias linear_;  ///< from the sums to the new residual
};

class ActivatedResult {
 public:
  __device__ ActivatedResult(const ChainParams& chain, const ChainGemv& gemv,
                             const ResultPlace& place)
      : form_(chain.activation),
        gate_sums_{place.sums, place.exists ? gemv.splits.value : 0},
        up_sums_{place.sums + gate_sums_.count * kSumsBytes, gate_sums_.count},
        y_(static_cast<Packed2<X>*>(gemv.y) + place.at / 2) {
    if (!place.exists) return;
    place.pad(gemv);
    gate_ = {gemv.weights[0], storage.ids[place.variant], place.column};
    up_ = {gemv.weights[1], storage.ids[place.variant], place.column};
    gate_.scale *= storage.input_scales[place.token];
    up_.scale *= storage.input_scales[place.token];
  }

  __device__ __forceinline__ void finish() const {
    const float2 gate = gate_.apply(gate_sums_.add(), {1, 1});
    const float2 up = up_.apply(up_sums_.add(), {1, 1});
    const auto sigmoid = [](float z) { return ptx::sigmoid(z); };
    const auto pair = pack2<X>(form_(gate.x, up.x, sigmoid), form_(gate.y, up.y, sigmoid));
    if (gate_sums_.count > 0) ptx::store_relaxed(y_, pair);
  }

 private:
  GateForm<float> form_;
  ItemSums<4> gate_sums_, up_sums_;
  Packed2<X>* y_;
  ScaleAndBias gate_, up_;
};

/// A part of the router's logits or of a low rank in float32, or a projection or down's result in
/// X.
template <class T>
class StoredResult {
 public:
  __device__ StoredResult(const ChainParams& chain, const ChainGemv& gemv, const ResultPlace& place)
      : sums_{place.sums, place.exists ? gemv.task_items.value : 0},
        y_(static_cast<Packed2<T>*>(gemv.y) + place.at / 2),
        input_scale_(gemv.role == ChainGemv::kDown ? &storage.one
                                                   : &storage.input_scales[place.token]) {
    if (place.exists) linear_ = scale_and_bias_of(chain, gemv, place.column);
    if (place.variant > 0) linear_.bias = {};
    if (gemv.role == ChainGemv::kReduce) input_scale_ = &storage.stream_scales[place.token];
  }

  __device__ __forceinline__ void finish() const {
    const float scale = *input_scale_;
    const float2 values = linear_.apply(sums_.add(), {scale, scale});
    if (sums_.count > 0) ptx::store_relaxed(y_, pack2<T>(values.x, values.y));
  }

 private:
  ItemSums<sizeof(T) == 4 ? 8 : 4> sums_;
  Packed2<T>* y_;
  const float* input_scale_;
  ScaleAndBias linear_;
};

}  // namespace switchglu::cuda::chain
