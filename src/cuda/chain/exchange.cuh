#pragma once

// How the blocks of a persistent kernel hand vectors to each other without a grid barrier.
//
// The data is its own flag, as in a Lamport all-reduce. The *exchange* starts out with all bits
// set, which is a NaN that no arithmetic instruction produces. A writer only stores its results,
// and a reader loads each word until it has another value. That takes one trip through the L2
// cache, where a fence, a counter and a load take three. Launches use the exchange's two buffers in
// turn, and each empties the buffer that the next one will use.

#include "cuda/ops/groups.cuh"
#include "cuda/ptx/copy.cuh"

namespace switchglu::cuda::chain {

inline constexpr std::uint32_t kPending = 0xFFFFFFFF;

__device__ inline bool is_pending(uint2 words) { return max(words.x, words.y) == kPending; }
__device__ inline bool is_pending(uint4 words) {
  return is_pending(uint2{max(words.x, words.y), max(words.z, words.w)});
}

template <class Words>
__device__ __forceinline__ Words poll(const Words* from) {
  for (;;) {
    if (const Words words = ptx::load_relaxed(from); !is_pending(words)) return words;
  }
}

/// Loads each of the `values` that is pending from `address_of(i)`, until none is. The loads are in
/// flight together.
template <int kCount, class AddressOf>
__device__ __forceinline__ void poll(uint4 (&values)[kCount], const AddressOf& address_of) {
  for (bool is_done = false; !is_done;) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (is_pending(values[i])) values[i] = ptx::load_relaxed(address_of(i));
    }
    is_done = true;
#pragma unroll
    for (int i = 0; i < kCount; ++i) is_done &= !is_pending(values[i]);
  }
}

/// Returns a chunk for `poll` to load, or else zeros.
__device__ inline uint4 pending_if(bool exists) {
  const std::uint32_t word = exists ? kPending : 0;
  return {word, word, word, word};
}

struct MarkPending {
  std::byte* buffer;

  __device__ void operator()(int index) const {
    reinterpret_cast<uint4*>(buffer)[index] = pending_if(true);
  }
};

/// Returns the sum of `count` floats of the exchange, which are a multiple of four. A whole warp
/// calls this.
__device__ __forceinline__ float gather_sum(const float* terms, int count) {
  float sum = 0;
#pragma unroll 1
  for (int first = 4 * lane_index(); first < count; first += 4 * kWarpSize) {
    const uint4 bits = poll(reinterpret_cast<const uint4*>(terms + first));
    sum += (float_from_bits(bits.x) + float_from_bits(bits.y)) +
           (float_from_bits(bits.z) + float_from_bits(bits.w));
  }
  return CooperativeWarp::sum(sum);
}

/// Returns the sum of four floats of the exchange over up to `kMaxParts` parts, which lie `stride`
/// such chunks apart.
template <int kMaxParts>
__device__ __forceinline__ float4 gather_parts(const uint4* first, int stride, int parts) {
  uint4 terms[kMaxParts];
#pragma unroll
  for (int i = 0; i < kMaxParts; ++i) terms[i] = pending_if(i < parts);
  poll(terms, [&](int i) { return first + i * stride; });
  float4 sum{};
#pragma unroll
  for (const uint4 term : terms) {
    sum = {sum.x + float_from_bits(term.x), sum.y + float_from_bits(term.y),
           sum.z + float_from_bits(term.z), sum.w + float_from_bits(term.w)};
  }
  return sum;
}

}  // namespace switchglu::cuda::chain
