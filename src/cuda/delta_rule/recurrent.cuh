#pragma once

// The gated delta rule in its recurrent form, fused from the convolution to the gated norm. It is
// the decoding step, and also takes prompts in float32 and under batch invariance.
//
// A block owns one value head of one segment, and keeps its state in registers:
//
//                 value columns, four to a lane ->
//     keys   |  warp 0   |
//       |    |   ...     |     The warps' parts of k S and q S meet in shared memory. The result
//       v    |  warp 15  |     needs no second pass: q S' = decay * q S + (q . k) * delta.

#include "cuda/ops/groups.cuh"
#include "ops/delta_rule.h"

namespace switchglu::cuda {

/// A warp writes a token's `values` of one head, four columns to a lane, normalized and gated.
template <class X>
__device__ void write_gated(const GatedDeltaRule& op, int token, int head,
                            const float (&values)[4]) {
  const int size = op.heads.value_dim;
  const int column = 4 * lane_index();
  float squares = 0;
#pragma unroll
  for (const float value : values) squares += value * value;
  const float factor = rsqrtf(CooperativeWarp::sum(squares) / size + op.epsilon);
  if (column >= size) return;
  const X* z = op.z.row<X>(token) + head * size + column;
  X* y = static_cast<X*>(op.y) + std::int64_t{token} * op.heads.value_size() + head * size + column;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const float logit = to_float(z[i]);
    const float gate = ptx::sigmoid(logit) * (op.gate_is_sigmoid ? 1 : logit);
    y[i] = from_float<X>(values[i] * factor * op.norm[column + i] * gate);
  }
}

inline constexpr int kRecurrentWarps = 16;

template <class X>
class RecurrentDeltaRule {
  static constexpr int kWarpKeys = kMaxDeltaDim / kRecurrentWarps;
  static_assert(kMaxDeltaDim == 4 * kWarpSize && kDeltaDimMultiple % kWarpKeys == 0);
  enum Part : std::uint8_t { kQuery, kKey, kValue, kGates };

 public:
  struct alignas(16) Four {
    float values[4];
  };
  struct Shared {
    Four inputs[3][kWarpSize];  ///< after the convolution; zeros past the head's size
    Four key_sums[kRecurrentWarps][kWarpSize], query_sums[kRecurrentWarps][kWarpSize];
    float decay, strength;
  };

  __device__ RecurrentDeltaRule(const GatedDeltaRule& op, Shared& shared)
      : op_(op), segment_(op.segments.list[blockIdx.y]), shared_(shared) {}

  __device__ void run() {
    // The last step wrote the state, and so it may be read ahead of the wait.
    const bool has_state = 4 * lane_ < heads_.value_dim && warp_ * kWarpKeys < heads_.key_dim;
    float* stored =
        op_.state_of(segment_, head_) + warp_ * kWarpKeys * heads_.value_dim + 4 * lane_;
    const auto row = [&](int key) {
      return reinterpret_cast<Four*>(stored + key * heads_.value_dim);
    };
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key)
      state_[key] = has_state && segment_.position > 0 ? *row(key) : Four{};
    ptx::pdl_wait();

#pragma unroll 1
    for (int index = 0; index < segment_.count; ++index) {
      load_inputs(index);
      __syncthreads();
      advance(segment_.first + index);
    }
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      if (has_state) *row(key) = state_[key];
    }
  }

 private:
  /// A thread convolves one channel. A lone token's place in the history is one that nobody reads.
  __device__ void load_inputs(int index) const {
    const int part = threadIdx.x / kMaxDeltaDim;
    const int column = threadIdx.x % kMaxDeltaDim;
    const int token = segment_.first + index;
    if (part == kGates) {
      if (column == 0) shared_.decay = expf(op_.log_decay<X>(token, head_));
      if (column == kWarpSize) shared_.strength = op_.strength<X>(token, head_);
      return;
    }
    const int key_head = head_ / heads_.group();
    const int channel = column + (part == kValue ? heads_.value_channel(head_)
                                  : part == kKey ? heads_.key_channel(key_head)
                                                 : heads_.query_channel(key_head));
    float value = 0;
    if (column < (part == kValue ? heads_.value_dim : heads_.key_dim)) {
      value = op_.convolution.value<X>(segment_, index, channel);
      if (segment_.count == 1 && (part == kValue || head_ % heads_.group() == 0))
        op_.convolution.save_channel<X>(segment_, channel);
    }
    shared_.inputs[part][column / 4].values[column % 4] = value * ptx::sigmoid(value);
  }

  __device__ static float dot(const Four& a, const Four& b) {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 4; ++i) sum += a.values[i] * b.values[i];
    return CooperativeWarp::sum(sum);
  }

  __device__ Four sum_of_warps(const Four (&parts)[kRecurrentWarps][kWarpSize]) const {
    Four sum{};
#pragma unroll
    for (int warp = 0; warp < kRecurrentWarps; ++warp) {
      const Four part = parts[warp][lane_];
#pragma unroll
      for (int i = 0; i < 4; ++i) sum.values[i] += part.values[i];
    }
    return sum;
  }

  /// It reads the inputs only before its barrier, so the next token's can follow at once.
  __device__ void advance(int token) {
    const Four query = shared_.inputs[kQuery][lane_];
    const Four key = shared_.inputs[kKey][lane_];
    const Four value = shared_.inputs[kValue][lane_];
    const float decay = shared_.decay;
    const float strength = shared_.strength;
    const float key_factor = rsqrtf(dot(key, key) + GatedDeltaRule::kUnitEpsilon);
    const float query_factor =
        rsqrtf((dot(query, query) + GatedDeltaRule::kUnitEpsilon) * heads_.key_dim);
    const float overlap = dot(query, key) * key_factor;

    float keys[kWarpKeys];
    Four key_sum{}, query_sum{};
#pragma unroll
    for (int k = 0; k < kWarpKeys; ++k) {
      const int at = warp_ * kWarpKeys + k;
      keys[k] = shared_.inputs[kKey][at / 4].values[k % 4] * key_factor;
      const float own_query = shared_.inputs[kQuery][at / 4].values[k % 4];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        key_sum.values[i] += keys[k] * state_[k].values[i];
        query_sum.values[i] += own_query * state_[k].values[i];
      }
    }
    shared_.key_sums[warp_][lane_] = key_sum;
    shared_.query_sums[warp_][lane_] = query_sum;
    __syncthreads();

    Four delta = sum_of_warps(shared_.key_sums);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      delta.values[i] = strength * (value.values[i] - decay * delta.values[i]);
#pragma unroll
      for (int k = 0; k < kWarpKeys; ++k)
        state_[k].values[i] = decay * state_[k].values[i] + keys[k] * delta.values[i];
    }
    if (warp_ != kRecurrentWarps - 1) return;
    Four result = sum_of_warps(shared_.query_sums);
#pragma unroll
    for (int i = 0; i < 4; ++i)
      result.values[i] = query_factor * (decay * result.values[i] + overlap * delta.values[i]);
    write_gated<X>(op_, token, head_, result.values);
  }

  const GatedDeltaRule& op_;
  const DeltaHeads& heads_ = op_.heads;
  const Segment segment_;
  Shared& shared_;
  const int head_ = blockIdx.x;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  Four state_[kWarpKeys];
};

template <class X>
__global__ void __launch_bounds__(kRecurrentWarps* kWarpSize)
    recurrent_kernel(const __grid_constant__ GatedDeltaRule op) {
  __shared__ typename RecurrentDeltaRule<X>::Shared shared;
  ptx::pdl_trigger();
  RecurrentDeltaRule<X>(op, shared).run();
}

}  // namespace switchglu::cuda
