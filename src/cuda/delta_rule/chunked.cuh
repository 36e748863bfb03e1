#pragma once

// The gated delta rule in its chunked form, on tensor cores, for prompts in 16 bits. Within a chunk
// of 32 tokens, with g their cumulative log decays and D[i][j] = exp(g[i] - g[j]) for j <= i:
//
//     T = D * inverse(I + strictly_lower(strength * K K')) * strength     the WY representation
//     U = T (V - exp(g) * K S)
//     O = exp(g) * Q S + (D * Q K') U
//     S = exp(g[last]) * S + K' (exp(g[last] - g) * U)
//
// `precompute_kernel` convolves, and finds T and D * Q K' for all the chunks at once. `scan_kernel`
// then carries S through a segment's chunks in its accumulators, and `gate_kernel` normalizes O.

#include "cuda/delta_rule/recurrent.cuh"
#include "cuda/ptx/copy.cuh"
#include "cuda/ptx/mma.cuh"

namespace switchglu::cuda {

inline constexpr int kChunkTokens = kWarpSize;
inline constexpr int kChunkedWarps = 4;
inline constexpr int kChunkedThreads = kChunkedWarps * kWarpSize;
/// The padding of a row in shared memory spreads eight rows over all banks.
inline constexpr int kHeadStride = (kMaxDeltaDim + 8) * 2;

/// It takes the segments after the decoding ones.
struct ChunkedParams {
  GatedDeltaRule op;
  void* vectors;      ///< [token][each head's q, then k, then v][kMaxDeltaDim], padded with zeros
  void* matrices;     ///< [token][value head][its rows of T and of D * Q K'][kChunkTokens]
  float* log_decays;  ///< g, as [token][value head]

  __host__ __device__ int vector_count() const {
    return 2 * op.heads.key_heads + op.heads.value_heads;
  }
  template <class X>
  __device__ X* vector(int token, int number) const {
    return static_cast<X*>(vectors) +
           (std::int64_t{token} * vector_count() + number) * kMaxDeltaDim;
  }
  template <class X>
  __device__ X* matrix_rows(int token, int head) const {
    return static_cast<X*>(matrices) +
           (std::int64_t{token} * op.heads.value_heads + head) * 2 * kChunkTokens;
  }
  __device__ float& log_decay(int token, int head) const {
    return log_decays[token * op.heads.value_heads + head];
  }
};

/// One key head of one chunk.
template <class X>
class ChunkPreparation {
  static constexpr int kWarpTokens = kChunkTokens / kChunkedWarps;
  static constexpr int kLaneColumns = kMaxDeltaDim / kWarpSize;

 public:
  struct alignas(16) Shared {
    X vectors[2][kChunkTokens][kHeadStride / 2];        ///< Q and K
    float products[2][kChunkTokens][kChunkTokens + 1];  ///< Q K' and K K'
  };

  __device__ ChunkPreparation(const ChunkedParams& params, int first_token, Shared& shared)
      : params_(params), first_(first_token), shared_(shared) {}

  __device__ void run() const {
    for (int part = 0; part < 2 + heads_.group(); ++part) prepare_vectors(part);
    __syncthreads();
    multiply();
    __syncthreads();
    for (int i = warp_; i < heads_.group(); i += kChunkedWarps)
      solve(heads_.value_head(key_head_, i));
  }

 private:
  /// Convolves this lane's columns of the warp's tokens, with all of the loads in flight at once.
  /// Columns past `size` are zeros.
  __device__ __forceinline__ void convolve(float (&sums)[kWarpTokens][kLaneColumns], int channel,
                                           int size) const {
    constexpr int kEarlier = kMaxTaps - 1;
    const Convolution& convolution = op_.convolution;
    const int last_tap = convolution.taps - 1;
    X inputs[kEarlier + kWarpTokens][kLaneColumns] = {};
#pragma unroll
    for (int i = -kEarlier; i < kWarpTokens; ++i) {
      const int row = warp_ * kWarpTokens + i;
      if (i < -last_tap || row >= count_) continue;
      const X* from = convolution.inputs<X>(segment_, first_ - segment_.first + row, last_tap);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        if (from != nullptr && column_of(j) < size)
          inputs[kEarlier + i][j] = from[channel + column_of(j)];
      }
    }
#pragma unroll
    for (int age = 0; age < kMaxTaps; ++age) {
      if (age > last_tap) break;
      const float* weights =
          convolution.weights + (last_tap - age) * convolution.channels + channel;
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const float weight = weights[min(column_of(j), size - 1)];
#pragma unroll
        for (int i = 0; i < kWarpTokens; ++i)
          sums[i][j] += weight * to_float(inputs[kEarlier + i - age][j]);
      }
    }
  }

  /// Makes the warp's tokens' q for `part` 0, their k for 1, and then each head's v.
  __device__ __forceinline__ void prepare_vectors(int part) const {
    const bool is_value = part >= 2;
    const int head = heads_.value_head(key_head_, part - 2);
    const int number = is_value ? 2 * heads_.key_heads + head : part * heads_.key_heads + key_head_;
    float values[kWarpTokens][kLaneColumns] = {};
    convolve(values, is_value ? heads_.value_channel(head) : number * heads_.key_dim,
             is_value ? heads_.value_dim : heads_.key_dim);
#pragma unroll
    for (int i = 0; i < kWarpTokens; ++i) {
      const int row = warp_ * kWarpTokens + i;
      float squares = 0;
#pragma unroll
      for (float& value : values[i]) {
        value = row < count_ ? value * ptx::sigmoid(value) : 0;
        squares += value * value;
      }
      // The queries' 1 / sqrt(key_dim) waits for the result, so that float16 keeps their digits.
      const float factor =
          is_value ? 1 : rsqrtf(CooperativeWarp::sum(squares) + GatedDeltaRule::kUnitEpsilon);
#pragma unroll
      for (int j = 0; j < kLaneColumns; ++j) {
        const X value = from_float<X>(values[i][j] * factor);
        if (!is_value) shared_.vectors[part][row][column_of(j)] = value;
        if (row < count_) params_.vector<X>(first_ + row, number)[column_of(j)] = value;
      }
    }
  }

  __device__ int column_of(int j) const { return j * kWarpSize + lane_; }

  /// A warp has 16 rows of one of the two products.
  __device__ void multiply() const {
    const int product = warp_ / 2;
    const int first_row = warp_ % 2 * 16;
    const std::uint32_t rows =
        ptx::shared_address(shared_.vectors[product][first_row + lane_ % 16]) + lane_ / 16 * 16;
    const std::uint32_t keys = ptx::shared_address(shared_.vectors[1][lane_ % 8]) + lane_ / 8 * 16;
    float sums[kChunkTokens / 8][4] = {};
#pragma unroll
    for (int byte = 0; byte < 2 * kMaxDeltaDim; byte += 64) {
      Packed2<X> left[8], right[4];
      ptx::ldmatrix<4>(left, rows + byte);
      ptx::ldmatrix<4>(left + 4, rows + byte + 32);
#pragma unroll
      for (int tile = 0; tile < kChunkTokens / 8; ++tile) {
        ptx::ldmatrix<4>(right, keys + 8 * tile * kHeadStride + byte);
        mma(sums[tile], left, right);
        mma(sums[tile], left + 4, right + 2);
      }
    }
#pragma unroll
    for (int i = 0; i < kChunkTokens / 2; ++i) {
      shared_.products[product][first_row + lane_ / 4 + i % 4 / 2 * 8]
                      [i / 4 * 8 + lane_ % 4 * 2 + i % 2] = sums[i / 4][i % 4];
    }
  }

  /// A lane finds one column of the inverse by forward substitution, in float32.
  __device__ void solve(int head) const {
    const bool exists = lane_ < count_;
    const float strength = exists ? op_.strength<X>(first_ + lane_, head) : 0;
    const float log_decay = warp_inclusive_sum(
        exists ? op_.log_decay<X>(first_ + lane_, head, op_.decay_of(head)) : 0.0F);
    if (exists) params_.log_decay(first_ + lane_, head) = log_decay;
    float column[kChunkTokens];
#pragma unroll
    for (int row = 0; row < kChunkTokens; ++row) {
      float sum = 0;
#pragma unroll
      for (int above = 0; above < row; ++above)
        sum += shared_.products[1][row][above] * column[above];
      column[row] = (row == lane_ ? 1 : 0) - __shfl_sync(ptx::kFullMask, strength, row) * sum;

      const float later = __shfl_sync(ptx::kFullMask, log_decay, row);
      const float decay = row >= lane_ ? __expf(later - log_decay) : 0;
      if (row >= count_) continue;
      X* to = params_.matrix_rows<X>(first_ + row, head);
      to[lane_] = from_float<X>(decay * column[row] * strength);
      to[kChunkTokens + lane_] = from_float<X>(decay * shared_.products[0][row][lane_]);
    }
  }

  const ChunkedParams& params_;
  const GatedDeltaRule& op_ = params_.op;
  const DeltaHeads& heads_ = op_.heads;
  const int first_;
  Shared& shared_;
  const Segment segment_ = op_.segments.at(first_);
  const int count_ = min(segment_.first + segment_.count - first_, kChunkTokens);
  const int key_head_ = blockIdx.y;
  const int warp_ = warp_index();
  const int lane_ = lane_index();
};

/// A block takes the chunks that start among 32 of the step's tokens, of which there is mostly one.
template <class X>
__global__ void __launch_bounds__(kChunkedThreads)
    precompute_kernel(const __grid_constant__ ChunkedParams params) {
  __shared__ typename ChunkPreparation<X>::Shared shared;
  const Segments& segments = params.op.segments;
  const int first = segments.decode_tokens + blockIdx.x * kChunkTokens;
  const int token = first + lane_index();
  const bool starts =
      token < segments.tokens && (token - segments.at(token).first) % kChunkTokens == 0;
  ptx::pdl_wait_and_trigger();
  for (unsigned left = __ballot_sync(ptx::kFullMask, starts); left != 0; left &= left - 1) {
    ChunkPreparation<X>(params, first + __ffs(left) - 1, shared).run();
    __syncthreads();
  }
}

/// Some columns of one value head of one segment. A warp has 16 of them, and needs nothing of the
/// others. It works on the transposes, so that each product's accumulators are the next one's A
/// fragments:
///
///                      keys or tokens ->
///     value columns  |       warp 0       |
///           v        |        ...         |
template <class X>
class ChunkScan {
  static constexpr int kStages = 3;
  static constexpr int kNarrowStride = (64 + 8) * 2;
  // A stage has these, each with a row for each token.
  static constexpr int kQueries = 0;
  static constexpr int kKeys = kQueries + kChunkTokens * kHeadStride;
  static constexpr int kValues = kKeys + kChunkTokens * kHeadStride;
  static constexpr int kMatrices = kValues + kChunkTokens * kNarrowStride;
  static constexpr int kStageBytes = kMatrices + kChunkTokens * kNarrowStride;
  static constexpr int kTokenTiles = kChunkTokens / 8;

 public:
  static constexpr int kColumns = 16 * kChunkedWarps;
  static constexpr int kSharedBytes = kStages * kStageBytes;
  static_assert(kColumns == 64 && 2 * kChunkTokens == 64);

  __device__ ChunkScan(const ChunkedParams& params, std::uint32_t shared)
      : params_(params), shared_(shared) {}

  __device__ __forceinline__ void run() {
    if (segment_.position > 0)
      for_each_state([](float& own, const float* stored) { own = *stored; });
    ptx::pdl_wait_and_trigger();
    const int chunks = ceil_div(segment_.count, kChunkTokens);
    for (int chunk = 0; chunk < kStages - 1; ++chunk) load(chunk);
    float next = log_decay_of(0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      const float log_decay = next;
      next = log_decay_of(chunk + 1);
      ptx::cp_async_wait<kStages - 2>();
      __syncthreads();
      load(chunk + kStages - 1);
      advance(chunk, log_decay);
    }
    for_each_state([](float own, float* stored) { *stored = own; });
  }

 private:
  using TokenSums = float[kTokenTiles][4];

  template <class Visit>
  __device__ __forceinline__ void for_each_state(const Visit& visit) {
    float* stored = op_.state_of(segment_.slot, head_);
#pragma unroll
    for (int i = 0; i < kMaxDeltaDim / 2; ++i) {
      const int key = i / 4 * 8 + lane_ % 4 * 2 + i % 2;
      const int column = column_of(i % 4);
      if (key < heads_.key_dim && column < heads_.value_dim)
        visit(state_[i / 4][i % 4], stored + key * heads_.value_dim + column);
    }
  }

  /// Returns the value column of one of a tile's four accumulators.
  __device__ int column_of(int accumulator) const {
    return blockIdx.x * kColumns + warp_ * 16 + lane_ / 4 + accumulator / 2 * 8;
  }
  __device__ int token_of(int tile, int accumulator) const {
    return 8 * tile + lane_ % 4 * 2 + accumulator % 2;
  }

  /// Returns g of this lane's token, or of the segment's last.
  __device__ float log_decay_of(int chunk) const {
    return params_.log_decay(segment_.first + min(chunk * kChunkTokens + lane_, segment_.count - 1),
                             head_);
  }

  /// Zeros stand for the tokens past the segment.
  __device__ __forceinline__ void load(int chunk) const {
    const std::uint32_t stage = shared_ + chunk % kStages * kStageBytes;
    const int count = segment_.count - chunk * kChunkTokens;
    const auto copy = [&](int start, int stride, const auto& row_of) SWITCHGLU_INLINE_LAMBDA {
      const int row_chunks = stride / 16 - 1;
#pragma unroll
      for (int i = 0; i < kChunkTokens * row_chunks; i += kChunkedThreads) {
        const int row = (i + threadIdx.x) / row_chunks;
        const int column = threadIdx.x % row_chunks * 8;
        const int token = segment_.first + chunk * kChunkTokens + min(row, count - 1);
        ptx::cp_async_16(stage + start + row * stride + 2 * column, row_of(token) + column,
                         row < count);
      }
    };
    if (count > 0) {
      copy(kQueries, kHeadStride, [&](int token) { return params_.vector<X>(token, key_head_); });
      copy(kKeys, kHeadStride,
           [&](int token) { return params_.vector<X>(token, heads_.key_heads + key_head_); });
      copy(kValues, kNarrowStride, [&](int token) {
        return params_.vector<X>(token, 2 * heads_.key_heads + head_) + blockIdx.x * kColumns;
      });
      copy(kMatrices, kNarrowStride,
           [&](int token) { return params_.matrix_rows<X>(token, head_); });
    }
    ptx::cp_async_commit();
  }

  /// Rounds four tiles of accumulators to the A fragments of two MMAs.
  __device__ static void round(Packed2<X> (&to)[8], const float (*tiles)[4]) {
#pragma unroll
    for (int i = 0; i < 8; ++i)
      to[i] = pack2<X>(tiles[i / 2][i % 2 * 2], tiles[i / 2][i % 2 * 2 + 1]);
  }

  /// Adds `left` times the transpose of 32 columns of the tokens' rows at `rows`.
  __device__ __forceinline__ void multiply(TokenSums& sums, const Packed2<X> (&left)[8],
                                           std::uint32_t rows, int stride) const {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; ++tile) {
      Packed2<X> right[4];
      ptx::ldmatrix<4>(right, rows + (8 * tile + lane_ % 8) * stride + lane_ / 8 * 16);
      mma(sums[tile], left, right);
      mma(sums[tile], left + 4, right + 2);
    }
  }

  /// Multiplies each token's accumulators by the `factor` of the lane with its number.
  __device__ __forceinline__ void scale_tokens(TokenSums& sums, float factor) const {
#pragma unroll
    for (int i = 0; i < 2 * kTokenTiles; ++i) {
      const float own = __shfl_sync(ptx::kFullMask, factor, token_of(i / 2, i % 2));
      sums[i / 2][i % 2] *= own;
      sums[i / 2][i % 2 + 2] *= own;
    }
  }

  __device__ __forceinline__ void add_values(TokenSums& sums, std::uint32_t stage) const {
#pragma unroll
    for (int tile = 0; tile < kTokenTiles; tile += 2) {
      Packed2<X> values[4];
      ptx::ldmatrix_trans(values, stage + kValues + (8 * tile + lane_ % 16) * kNarrowStride +
                                      warp_ * 32 + lane_ / 16 * 16);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        sums[tile + i % 2][i / 2 * 2] += values[i].floats().x;
        sums[tile + i % 2][i / 2 * 2 + 1] += values[i].floats().y;
      }
    }
  }

  __device__ __forceinline__ void advance(int chunk, float log_decay) {
    const std::uint32_t stage = shared_ + chunk % kStages * kStageBytes;
    const float last = __shfl_sync(ptx::kFullMask, log_decay, kWarpSize - 1);
    Packed2<X> left[8];
    TokenSums errors = {}, results = {}, deltas = {};
#pragma unroll
    for (int key = 0; key < kMaxDeltaDim; key += 32) {
      round(left, &state_[key / 8]);
      multiply(errors, left, stage + kKeys + 2 * key, kHeadStride);
      multiply(results, left, stage + kQueries + 2 * key, kHeadStride);
    }
    scale_tokens(errors, -__expf(log_decay));
    scale_tokens(results, __expf(log_decay));
    add_values(errors, stage);
    round(left, errors);
    multiply(deltas, left, stage + kMatrices, kNarrowStride);
    round(left, deltas);
    multiply(results, left, stage + kMatrices + 2 * kChunkTokens, kNarrowStride);
    write(chunk, results);

    scale_tokens(deltas, __expf(last - log_decay));
    round(left, deltas);
    const float decay = __expf(last);
#pragma unroll
    for (int key = 0; key < kMaxDeltaDim; key += 16) {
#pragma unroll
      for (int i = 0; i < 8; ++i) state_[key / 8 + i / 4][i % 4] *= decay;
#pragma unroll
      for (int token = 0; token < kChunkTokens; token += 16) {
        Packed2<X> keys[4];
        ptx::ldmatrix_trans(
            keys, stage + kKeys + (token + lane_ % 16) * kHeadStride + 2 * key + lane_ / 16 * 16);
        mma(state_[key / 8], left + token / 4, keys);
        mma(state_[key / 8 + 1], left + token / 4, keys + 2);
      }
    }
  }

  /// O takes y's place until it is normalized.
  __device__ __forceinline__ void write(int chunk, const TokenSums& results) const {
    X* y = static_cast<X*>(op_.y) +
           std::int64_t{segment_.first + chunk * kChunkTokens} * heads_.value_size() +
           head_ * heads_.value_dim;
#pragma unroll
    for (int i = 0; i < 4 * kTokenTiles; ++i) {
      const int token = token_of(i / 4, i % 4);
      if (chunk * kChunkTokens + token < segment_.count && column_of(i % 4) < heads_.value_dim)
        y[token * heads_.value_size() + column_of(i % 4)] = from_float<X>(results[i / 4][i % 4]);
    }
  }

  const ChunkedParams& params_;
  const GatedDeltaRule& op_ = params_.op;
  const DeltaHeads& heads_ = op_.heads;
  const std::uint32_t shared_;
  const Segment segment_ = op_.segments.list[op_.segments.decode_tokens + blockIdx.z];
  const int head_ = blockIdx.y;
  const int key_head_ = heads_.key_head_of(head_);
  const int warp_ = warp_index();
  const int lane_ = lane_index();
  float state_[kMaxDeltaDim / 8][4] = {};
};

template <class X>
__global__ void __launch_bounds__(kChunkedThreads)
    scan_kernel(const __grid_constant__ ChunkedParams params) {
  extern __shared__ __align__(128) std::byte scan_stages[];
  ChunkScan<X>(params, ptx::shared_address(scan_stages)).run();
}

/// A warp owns one head of one token.
template <class X>
__global__ void __launch_bounds__(kChunkedThreads)
    gate_kernel(const __grid_constant__ ChunkedParams params) {
  const GatedDeltaRule& op = params.op;
  const int token = op.segments.decode_tokens + blockIdx.x;
  const int head = blockIdx.y * kChunkedWarps + warp_index();
  ptx::pdl_wait_and_trigger();
  if (head >= op.heads.value_heads) return;
  const int size = op.heads.value_dim;
  const int column = min(4 * lane_index(), size - 4);
  const X* results = Strided{op.y, op.heads.value_size()}.row<X>(token) + head * size;
  const X* z = op.z.row<X>(token) + head * size;
  const float factor = 4 * lane_index() < size ? rsqrtf(op.heads.key_dim) : 0;
  Four values, gates;
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    values[i] = factor * to_float(results[column + i]);
    gates[i] = op.norm[column + i] * output_gate(op, to_float(z[column + i]));
  }
  write_gated<X>(op, token, head, values, gates);
}

}  // namespace switchglu::cuda
