#pragma once

// The gated delta rule in its recurrent form, fused from the convolution to the gated norm. It is
// the decoding step, and also takes prompts in float32 and under batch invariance. With `kVerifies`
// it takes drafts, and stores the state after every token.
//
// A block owns one value head of one segment, and keeps its state in registers:
//
//                 value columns, four to a lane ->
//     keys   |  warp 0   |
//       |    |   ...     |     The warps' parts of k S and q S meet in shared memory. The result
//       v    |  warp 15  |     needs no second pass: q S' = decay * q S + (q . k) * delta.
//
// The state, the weights and the convolution's history come from DRAM, and all are read ahead of
// the PDL wait. After it, a thread has one round of loads from the L2 cache.

#include "cuda/ops/groups.cuh"
#include "ops/delta_rule.h"

namespace switchglu::cuda {

/// A lane's columns of a head.
struct alignas(16) Four : std::array<float, 4> {};

/// A whole warp calls this.
__device__ inline float dot(const Four& a, const Four& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 4; ++i) sum += a[i] * b[i];
  return CooperativeWarp::sum(sum);
}

__device__ inline float output_gate(const GatedDeltaRule& op, float logit) {
  return ptx::sigmoid(logit) * (op.gate_is_sigmoid ? 1 : logit);
}

/// A warp writes a token's `values` of one head, normalized and times the `gates`, which include
/// the norm's weights. Values past the head are zeros.
template <class X>
__device__ void write_gated(const GatedDeltaRule& op, int token, int head, const Four& values,
                            const Four& gates) {
  struct alignas(4 * sizeof(X)) Rounded : std::array<X, 4> {};
  const int size = op.heads.value_dim;
  const float factor = rsqrtf(__fdividef(dot(values, values), size) + op.epsilon);
  Rounded rounded;
#pragma unroll
  for (int i = 0; i < 4; ++i) rounded[i] = from_float<X>(values[i] * factor * gates[i]);
  X* y = static_cast<X*>(op.y) + std::int64_t{token} * op.heads.value_size() + head * size;
  if (4 * lane_index() < size) reinterpret_cast<Rounded*>(y)[lane_index()] = rounded;
}

inline constexpr int kRecurrentWarps = 16;

template <class X, bool kVerifies>
class RecurrentDeltaRule {
  static constexpr int kWarpKeys = kMaxDeltaDim / kRecurrentWarps;
  static_assert(kMaxDeltaDim == 4 * kWarpSize && kDeltaDimMultiple % kWarpKeys == 0);
  /// A quarter of the block's threads loads each of a token's inputs, a column to a thread.
  enum Part : std::uint8_t { kQuery, kKey, kValue, kGate };

  /// Columns past the head's size are zeros.
  struct Row {
    Four lanes[kWarpSize];

    __device__ float& operator[](int column) { return lanes[column / 4][column % 4]; }
  };

 public:
  struct Shared {
    Row inputs[kGate + 1];
    Row key_sums[kRecurrentWarps], query_sums[kRecurrentWarps];
    Row deltas, results;
    float decay, strength;
  };

  __device__ RecurrentDeltaRule(const GatedDeltaRule& op, Shared& shared)
      : op_(op), segment_(op.segments.list[blockIdx.z]), shared_(shared) {}

  __device__ __forceinline__ void run() {
    float* stored = own_state(segment_.slot);
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key)
      state_[key] = has_state_ && segment_.position > 0 ? *row(stored, key) : Four{};
    const bool convolves = has_column_ && part_ != kGate;
    float weight = 0;  // of the token's own tap, or of the norm
    if (has_column_) weight = convolves ? op_.convolution.own_weight(channel_) : op_.norm[column_];
    const GatedDeltaRule::Decay decay = op_.decay_of(head_);

#pragma unroll 1
    for (int index = 0; index < segment_.count; ++index) {
      const int token = segment_.first + index;
      const float earlier =
          convolves ? op_.convolution.earlier_taps<X>(segment_, index, channel_) : 0;
      ptx::pdl_wait();
      part_ == kGate ? load_gates(token, weight, decay) : convolve(token, weight, earlier);
      __syncthreads();
      advance(token);
      if constexpr (kVerifies) store(own_state(op_.segments.draft_slots[token]));
    }
    if constexpr (!kVerifies) store(stored);
  }

 private:
  /// Returns where this thread's part of the head's state starts in a slot.
  __device__ float* own_state(int slot) const {
    return op_.state_of(slot, head_) + warp_ * kWarpKeys * heads_.value_dim + 4 * lane_;
  }
  __device__ Four* row(float* state, int key) const {
    return reinterpret_cast<Four*>(state + key * heads_.value_dim);
  }

  __device__ __forceinline__ void store(float* state) const {
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key) {
      const Four& own = state_[key];
      // nvcc splits a plain assignment into four stores, which takes microseconds.
      if (has_state_)
        __stcg(reinterpret_cast<float4*>(row(state, key)), {own[0], own[1], own[2], own[3]});
    }
  }

  __device__ int first_channel() const {
    if (part_ == kValue) return heads_.value_channel(head_);
    return part_ == kKey ? heads_.key_channel(blockIdx.y) : heads_.query_channel(blockIdx.y);
  }

  /// A decoding token also saves its input. That cannot race with the other blocks' reads, because
  /// the history's ring has a spare place.
  __device__ __forceinline__ void convolve(int token, float weight, float earlier) const {
    const Convolution& convolution = op_.convolution;
    const X input = has_column_ ? convolution.x.row<X>(token)[channel_] : X{};
    if (has_column_ && segment_.count == 1 && (part_ == kValue || blockIdx.x == 0))
      convolution.save_channel(segment_, channel_, input);
    const float value = earlier + weight * to_float(input);
    shared_.inputs[part_][column_] = value * ptx::sigmoid(value);
  }

  __device__ __forceinline__ void load_gates(int token, float norm,
                                             GatedDeltaRule::Decay decay) const {
    const X logit = has_column_ ? op_.z.row<X>(token)[head_ * heads_.value_dim + column_] : X{};
    if (column_ == 0) shared_.strength = op_.strength<X>(token, head_);
    if (column_ == kWarpSize) shared_.decay = __expf(op_.log_decay<X>(token, head_, decay));
    shared_.inputs[kGate][column_] = norm * output_gate(op_, to_float(logit));
  }

  /// Returns the sum of the warps' parts in this thread's column.
  __device__ float sum_of(Row (&parts)[kRecurrentWarps]) const {
    float sum = 0;
#pragma unroll
    for (Row& part : parts) sum += part[column_];
    return sum;
  }

  /// Updates the state and writes the token's result. The shared inputs are not read after the last
  /// barrier, so the next token may overwrite them at once.
  __device__ __forceinline__ void advance(int token) {
    const Four gates = shared_.inputs[kGate].lanes[lane_];
    const float decay = shared_.decay;
    float keys[kWarpKeys];
    Four key_sum{}, query_sum{};
#pragma unroll
    for (int k = 0; k < kWarpKeys; ++k) {
      keys[k] = shared_.inputs[kKey][warp_ * kWarpKeys + k];
      const float own_query = shared_.inputs[kQuery][warp_ * kWarpKeys + k];
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        key_sum[i] += keys[k] * state_[k][i];
        query_sum[i] += own_query * state_[k][i];
      }
    }
    shared_.key_sums[warp_].lanes[lane_] = key_sum;
    shared_.query_sums[warp_].lanes[lane_] = query_sum;
    __syncthreads();

    if (part_ == kValue) {
      const Four query = shared_.inputs[kQuery].lanes[lane_];
      const Four key = shared_.inputs[kKey].lanes[lane_];
      const float key_factor = rsqrtf(dot(key, key) + GatedDeltaRule::kUnitEpsilon);
      const float query_factor =
          rsqrtf((dot(query, query) + GatedDeltaRule::kUnitEpsilon) * heads_.key_dim);
      const float overlap = dot(query, key) * key_factor;
      const float recalled = decay * key_factor * sum_of(shared_.key_sums);
      const float delta = shared_.strength * (shared_.inputs[kValue][column_] - recalled);
      shared_.deltas[column_] = key_factor * delta;
      shared_.results[column_] =
          query_factor * (decay * sum_of(shared_.query_sums) + overlap * delta);
    }
    __syncthreads();

    if (warp_ == 0) write_gated<X>(op_, token, head_, shared_.results.lanes[lane_], gates);
    const Four deltas = shared_.deltas.lanes[lane_];
#pragma unroll
    for (int k = 0; k < kWarpKeys; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) state_[k][i] = decay * state_[k][i] + keys[k] * deltas[i];
    }
  }

  const GatedDeltaRule& op_;
  const DeltaHeads& heads_ = op_.heads;
  const Segment segment_;
  Shared& shared_;
  const int head_ = heads_.value_head(blockIdx.y, blockIdx.x);
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  const int part_ = warp_ * kWarpSize / kMaxDeltaDim;
  const int column_ = threadIdx.x % kMaxDeltaDim;
  const bool has_column_ = column_ < (part_ < kValue ? heads_.key_dim : heads_.value_dim);
  const int channel_ = first_channel() + column_;
  const bool has_state_ = 4 * lane_ < heads_.value_dim && warp_ * kWarpKeys < heads_.key_dim;
  Four state_[kWarpKeys];
};

template <class X, bool kVerifies>
__global__ void __launch_bounds__(kRecurrentWarps* kWarpSize, 2)
    recurrent_kernel(const __grid_constant__ GatedDeltaRule op) {
  __shared__ typename RecurrentDeltaRule<X, kVerifies>::Shared shared;
  ptx::pdl_trigger();
  RecurrentDeltaRule<X, kVerifies>(op, shared).run();
}

}  // namespace switchglu::cuda
