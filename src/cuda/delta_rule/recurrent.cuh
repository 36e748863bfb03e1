#pragma once

// The gated delta rule in its recurrent form, fused from the convolution to the gated norm. It is
// the decoding step, for which `kDecodes` says that every segment has one token. It also takes
// prompts in float32 and under batch invariance, and drafts, for which it stores the state and the
// convolution's history after every token.
//
// A block owns one value head of one segment, and keeps its state in registers:
//
//                 value columns, four to a lane ->
//     keys   |  warp 0   |
//       |    |   ...     |     The warps' parts of k S and q S meet in shared memory. The result
//       v    |  warp 15  |     needs no second pass: q S' = decay * q S + (q . k) * delta.
//
// The state, the weights and the convolution's history come from DRAM, and all are read ahead of
// the PDL wait. After it, a thread has one round of loads from the L2 cache for each *tile* of
// up to four tokens.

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

template <class X, bool kDecodes>
class RecurrentDeltaRule {
  static constexpr int kWarpKeys = kMaxDeltaDim / kRecurrentWarps;
  static constexpr int kTileTokens = kDecodes ? 1 : 4;
  static constexpr int kEarlier = kMaxTaps - 1;
  static_assert(kMaxDeltaDim == 4 * kWarpSize && kDeltaDimMultiple % kWarpKeys == 0);
  /// A quarter of the block's threads loads each of a token's inputs, a column to a thread.
  enum Part : std::uint8_t { kQuery, kKey, kValue, kGate };

  /// Columns past the head's size are zeros.
  struct Row {
    Four lanes[kWarpSize];

    __device__ float& operator[](int column) { return lanes[column / 4][column % 4]; }
  };

  struct Token {
    Row inputs[kGate + 1];
    float decay, strength;
    int slot;  ///< of the state after it
  };

  /// A channel's inputs of a tile, after the `kEarlier` before it.
  using Window = std::array<X, kEarlier + kTileTokens>;
  /// Those of a shorter convolution start with zeros.
  using Taps = std::array<float, kMaxTaps>;

 public:
  struct Shared {
    Token tokens[kTileTokens];
    Row key_sums[kRecurrentWarps], query_sums[kRecurrentWarps];
    Row deltas, results;
  };

  __device__ RecurrentDeltaRule(const GatedDeltaRule& op, Shared& shared)
      : op_(op), segment_(op.segments.list[blockIdx.z]), shared_(shared) {}

  __device__ __forceinline__ void run() {
    float* stored = own_state(segment_.slot);
#pragma unroll
    for (int key = 0; key < kWarpKeys; ++key)
      state_[key] = has_state_ && segment_.position > 0 ? *row(stored, key) : Four{};

#pragma unroll 1
    for (int first = 0; first < count_; first += kTileTokens) {
      part_ == kGate ? load_gates(first) : convolve(first);
      __syncthreads();
#pragma unroll 1
      for (int i = 0; i < min(kTileTokens, count_ - first); ++i)
        advance(segment_.first + first + i, shared_.tokens[i]);
    }
    if (!verifies_) store(stored);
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

  __device__ __forceinline__ Taps load_weights() const {
    const Convolution& convolution = op_.convolution;
    Taps weights;
#pragma unroll
    for (int i = 0; i < kMaxTaps; ++i) {
      const int tap = i + convolution.taps - kMaxTaps;
      const unsigned at = tap * convolution.channels + channel_;
      weights[i] = has_column_ && tap >= 0 ? convolution.weights[at] : 0;
    }
    return weights;
  }

  /// Fills a part of the window of the tile that starts with the segment's token number `first`.
  template <int kBegin, int kEnd>
  __device__ __forceinline__ void load_inputs(Window& window, int first) const {
    const Convolution& convolution = op_.convolution;
#pragma unroll
    for (int i = kBegin; i < kEnd; ++i) {
      const int index = first + i - kEarlier;
      const bool is_seen = has_column_ && i + convolution.taps > kEarlier &&
                           segment_.position + index >= 0 && index < count_;
      const X* from = convolution.row<X>(segment_, index) + channel_;
      window[i] = is_seen ? *from : X{};
    }
  }

  __device__ __forceinline__ void convolve(int first) const {
    const Taps weights = load_weights();
    Window window;
    load_inputs<0, kEarlier>(window, first);
    ptx::pdl_wait();
    load_inputs<kEarlier, kEarlier + kTileTokens>(window, first);
    int slots[kTileTokens];
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i) {
      slots[i] = slot_after(first + i);
      float value = 0;
#pragma unroll
      for (int tap = 0; tap < kMaxTaps; ++tap)
        value = fmaf(weights[tap], to_float(window[i + tap]), value);
      shared_.tokens[i].inputs[part_][column_] = value * ptx::sigmoid(value);
    }
    // Value heads share their query and key, so only the first of them saves those.
    const bool owns_channel = has_column_ && (part_ == kValue || blockIdx.x == 0);
    if (owns_channel && (verifies_ || count_ == 1)) save_history(first, window, slots);
  }

  /// This cannot race with the other blocks' reads, because the history's ring has a spare place,
  /// and a drafted token a slot of its own. `SaveHistory` does the same for a prompt.
  __device__ __forceinline__ void save_history(int first, const Window& window,
                                               const int (&slots)[kTileTokens]) const {
#pragma unroll
    for (int i = 0; i < kTileTokens && first + i < count_; ++i) {
      Segment target = segment_;
      target.slot = slots[i];
      // The first token's slot has its earlier inputs already.
#pragma unroll
      for (int back = 0; back < kEarlier; ++back) {
        if (back > 0 && first + i == 0) break;
        op_.convolution.saved<X>(target, first + i - back)[channel_] = window[kEarlier + i - back];
      }
    }
  }

  /// The segment's last token stands in for those past its end, here and in `load_gates`.
  __device__ int slot_after(int index) const {
    if (!verifies_) return segment_.slot;
    return op_.segments.slot_after(segment_, min(index, count_ - 1));
  }

  __device__ __forceinline__ void load_gates(int first) const {
    const float norm = has_column_ ? op_.norm[column_] : 0;
    const GatedDeltaRule::Decay decay = op_.decay_of(head_);
    ptx::pdl_wait();
    const auto token = [&](int i) { return segment_.first + min(first + i, count_ - 1); };
    X logits[kTileTokens] = {};
#pragma unroll
    for (int i = 0; i < kTileTokens && has_column_; ++i)
      logits[i] = op_.z.row<X>(token(i))[head_ * heads_.value_dim + column_];
    // Each of three warps has one kind of scalar, with a lane for each token.
    enum Scalar : std::uint8_t { kStrength, kDecay, kSlot };
    if (lane_ < kTileTokens) {
      Token& own = shared_.tokens[lane_];
      const int scalar = column_ / kWarpSize;
      if (scalar == kStrength) own.strength = op_.strength<X>(token(lane_), head_);
      if (scalar == kDecay) own.decay = __expf(op_.log_decay<X>(token(lane_), head_, decay));
      if (scalar == kSlot && verifies_) own.slot = slot_after(first + lane_);
    }
#pragma unroll
    for (int i = 0; i < kTileTokens; ++i)
      shared_.tokens[i].inputs[kGate][column_] = norm * output_gate(op_, to_float(logits[i]));
  }

  /// Returns the sum of the warps' parts in this thread's column.
  __device__ float sum_of(Row (&parts)[kRecurrentWarps]) const {
    float sum = 0;
#pragma unroll
    for (Row& part : parts) sum += part[column_];
    return sum;
  }

  /// Updates the state and writes the result of the step's token number `index`. Its inputs are not
  /// read after the last barrier, so the next tile may overwrite them at once. The FMAs are
  /// explicit, so that both kernels round alike.
  __device__ __forceinline__ void advance(int index, Token& token) {
    const Four gates = token.inputs[kGate].lanes[lane_];
    const float decay = token.decay;
    const int slot = verifies_ ? token.slot : 0;
    float keys[kWarpKeys];
    Four key_sum{}, query_sum{};
#pragma unroll
    for (int k = 0; k < kWarpKeys; ++k) {
      keys[k] = token.inputs[kKey][warp_ * kWarpKeys + k];
      const float own_query = token.inputs[kQuery][warp_ * kWarpKeys + k];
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
      const Four query = token.inputs[kQuery].lanes[lane_];
      const Four key = token.inputs[kKey].lanes[lane_];
      const float key_factor = rsqrtf(dot(key, key) + GatedDeltaRule::kUnitEpsilon);
      const float query_factor =
          rsqrtf((dot(query, query) + GatedDeltaRule::kUnitEpsilon) * heads_.key_dim);
      const float overlap = dot(query, key) * key_factor;
      const float recalled = decay * key_factor * sum_of(shared_.key_sums);
      const float delta = token.strength * (token.inputs[kValue][column_] - recalled);
      shared_.deltas[column_] = key_factor * delta;
      shared_.results[column_] =
          query_factor * fmaf(overlap, delta, decay * sum_of(shared_.query_sums));
    }
    __syncthreads();

    if (warp_ == 0) write_gated<X>(op_, index, head_, shared_.results.lanes[lane_], gates);
    const Four deltas = shared_.deltas.lanes[lane_];
#pragma unroll
    for (int k = 0; k < kWarpKeys; ++k) {
#pragma unroll
      for (int i = 0; i < 4; ++i) state_[k][i] = fmaf(keys[k], deltas[i], decay * state_[k][i]);
    }
    if (verifies_) store(own_state(slot));
  }

  const GatedDeltaRule& op_;
  const DeltaHeads& heads_ = op_.heads;
  const Segment segment_;
  Shared& shared_;
  const int count_ = kDecodes ? 1 : segment_.count;
  const bool verifies_ = !kDecodes && op_.segments.draft_slots != nullptr;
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

template <class X, bool kDecodes>
__global__ void __launch_bounds__(kRecurrentWarps* kWarpSize, 2)
    recurrent_kernel(const __grid_constant__ GatedDeltaRule op) {
  __shared__ typename RecurrentDeltaRule<X, kDecodes>::Shared shared;
  ptx::pdl_trigger();
  RecurrentDeltaRule<X, kDecodes>(op, shared).run();
}

}  // namespace switchglu::cuda
