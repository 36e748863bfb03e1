#pragma once

// The GEMV and the grouped GEMM on unpacked weights, behind `gather_qmm`. Their arithmetic is that
// of warp_mma.cuh, so no weight is rounded.
//
// An MMA does not care in which order it meets the columns. So a lane takes a *run* of neighbouring
// codes as they lie, pairs its first half with its second as a converter wants them, and pairs the
// token's values likewise. Four runs make a scale step: 32 columns, or a group if that is shorter.
//
//   run            c0 c1 c2 c3 c4 c5 c6 c7
//   packed pairs   (c0 c4) (c1 c5) (c2 c6) (c3 c7)

#include "cuda/gemm/epilogue.cuh"
#include "formats/codec.h"

namespace switchglu::cuda {

template <class Codec, class X>
struct Run {
  using Converter = CodeConverter<typename Codec::Code, X, false>;
  using W = typename Converter::Operand;
  static constexpr int kBits = Codec::Code::kBits;
  static constexpr int kScaleK = std::min(Codec::kGroupSizes.front(), UnpackedShape::kScaleK);
  static constexpr int kColumns = kScaleK / 4;
  static constexpr int kPairs = kColumns / 2;
  static constexpr int kBytes = kColumns * kBits / 8;

  /// Two rows' packed pairs, interleaved.
  using Weights = Packed2<W>[2 * kPairs];

  /// A token's values, in the order of memory.
  struct alignas(std::min<int>(kColumns * sizeof(X), 16)) Values {
    Packed2<X> neighbours[kPairs];
  };

  /// The run is in the low bits of `codes`.
  __device__ static void decode(Weights& weights, int row, std::uint64_t codes) {
    const auto left = static_cast<std::uint32_t>(codes);
    const auto right = static_cast<std::uint32_t>(codes >> kPairs * kBits);
    const std::uint32_t streams[] = {kBytes == 4 ? left : __byte_perm(left, right, 0x5410),
                                     __byte_perm(left, right, 0x7632)};
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      // Each goes through as a first packed pair, so that all have the same magic bias.
      const std::uint32_t both = extract(streams, i * kBits, kBits, 0);
      weights[2 * i + row] = Converter::pair(&both, 0);
    }
  }

  __device__ static void multiply(float (&dots)[4], float (&x_sums)[4], const Weights& weights,
                                  const Values& values) {
    Packed2<X> x[kPairs];
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      const Packed2<X> a = values.neighbours[i / 2];
      const Packed2<X> b = values.neighbours[(kPairs + i) / 2];
      if constexpr (sizeof(X) == 2) {
        x[i] = {__byte_perm(a.bits, b.bits, i % 2 == 0 ? 0x5410 : 0x7632)};
      } else {
        x[i] = i % 2 == 0 ? Packed2<X>{a.left, b.left} : Packed2<X>{a.right, b.right};
      }
    }
#pragma unroll
    for (int i = 0; i < kPairs / 2; ++i) mma(dots, weights + 4 * i, x + 2 * i);
    if constexpr (Codec::kHasOffsets) sum_tokens<W, kPairs / 2>(x_sums, x);
  }

  /// Returns a group's scale, and its offset less the magic bias.
  template <class Scale>
  __device__ static float2 load_group(const StoredMatrix& weights, std::int64_t group) {
    const auto load = [&](const std::byte* values) {
      return to_float(reinterpret_cast<const Scale*>(values)[group]);
    };
    const float scale = load(weights.scales);
    const float offset = Codec::kHasOffsets ? load(weights.offsets) : 0;
    return {scale, fmaf(-Converter::magic_bias(false), scale, offset)};
  }

  __device__ static void scale_into(float& total, float2 group, float dot, float x_sum) {
    if constexpr (Codec::kHasOffsets) total = fmaf(group.y, x_sum, total);
    total = fmaf(group.x, dot, total);
  }
};

/// Returns what element `at` of the result is multiplied by, if anything.
template <class X>
__device__ X up_at(const UnpackedGemm& op, std::int64_t at) {
  return op.up == nullptr ? X{} : static_cast<const X*>(op.up)[at];
}

template <class X>
__device__ void write_result(const UnpackedGemm& op, std::int64_t at, float sum, X up) {
  float value = sum * op.weights.global_scale;
  if (op.up != nullptr) {
    const GateForm<float> swiglu({Activation::Kind::kSwiGLU});
    value = swiglu(value, to_float(up), [](float z) { return ptx::sigmoid(z); });
  }
  static_cast<X*>(op.y)[at] = from_float<X>(value);
}

// The GEMV serves rows of the result that share no expert. A block owns one row and some N-tiles,
// whose warps split K. Nothing goes through shared memory: lane 4g + t loads a whole scale step of
// rows g and g + 8, so each lane has a scale of its own. The MMA's token columns keep the four
// steps apart, since only lane 4 * 2t + t loads the token:
//
//   a span     | step: lanes t = 0 | t = 1 | t = 2 | t = 3 |
//   column 0   |       token       |   0   |   0   |   0   |
//   column 2   |         0         | token |   0   |   0   |     and so on

/// A lane's scale step in the GEMV, from loading it to adding it.
template <class Codec, class X>
class RowStep {
  using R = Run<Codec, X>;
  static constexpr int kWords = R::kBytes;  // four runs

 public:
  /// `rows` count among all experts'. A step past the last adds nothing.
  __device__ void load(const UnpackedParams& params, const std::int64_t (&rows)[2], const X* token,
                       int column) {
    exists_ = column < params.x.stride;
    column = exists_ ? column : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t first = rows[half] * params.x.stride + column;
      const std::byte* codes = params.op.weights.codes + (first >> 3) * R::kBits;
      group_indices_[half] = first >> params.group_shift;
      constexpr int kVector = 4 * words_per_vector(kWords);
      params.wide_codes ? copy<kVector>(words_[half], codes) : copy<4>(words_[half], codes);
    }
    if (exists_ && lane_index() / 4 == lane_index() % 4 * 2) {
      params.x.vectorized ? copy<16>(values_, token + column)
                          : copy<sizeof(X)>(values_, token + column);
    }
  }

  template <class Scale>
  __device__ void load_groups(const StoredMatrix& weights) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      groups_[half] = R::template load_group<Scale>(weights, group_indices_[half]);
    }
  }

  __device__ void add_to(float (&totals)[2]) const {
    float dots[4] = {};
    float x_sums[4] = {};
#pragma unroll
    for (int run = 0; run < 4; ++run) {
      const int word = run * R::kBytes / 4;
      typename R::Weights weights;
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const std::uint64_t next = words_[half][std::min(word + 1, kWords - 1)];
        R::decode(weights, half, (words_[half][word] | next << 32) >> run * R::kBytes % 4 * 8);
      }
      R::multiply(dots, x_sums, weights, values_[run]);
    }
    if (!exists_) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      R::scale_into(totals[half], groups_[half], dots[2 * half], x_sums[0]);
    }
  }

 private:
  /// Copies in loads of `kBytes`.
  template <int kBytes, class T>
  __device__ static void copy(T& to, const void* from) {
    struct alignas(kBytes) Chunk {
      std::conditional_t<kBytes == 2, std::uint16_t, std::uint32_t> parts[ceil_div(kBytes, 4)];
    } chunks[sizeof(T) / kBytes];
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / kBytes; ++i)
      chunks[i] = static_cast<const Chunk*>(from)[i];
    memcpy(&to, chunks, sizeof(T));
  }

  bool exists_;
  std::uint32_t words_[2][kWords];
  typename R::Values values_[4] = {};
  std::int64_t group_indices_[2];
  float2 groups_[2];
};

template <class Codec, class X>
__global__ void __launch_bounds__(UnpackedShape::kWarps* kWarpSize, sizeof(X) == 2 ? 3 : 1)
    unpacked_gemv_kernel(const __grid_constant__ UnpackedParams params) {
  constexpr int kScaleK = Run<Codec, X>::kScaleK;
  constexpr int kSpans = Codec::Code::kBits <= 4 ? 2 : 1;  // in flight in a warp
  __shared__ float sums[UnpackedShape::kWarps][kTileN];

  const UnpackedGemm& op = params.op;
  const int lane = lane_index();
  const int part = uniform(threadIdx.y);
  const int parts = blockDim.y;
  const int first_output = (blockIdx.x * blockDim.z + threadIdx.z) * kTileN;
  const int outputs = static_cast<int>(op.spec.rows);
  const int y_row = params.first_row + blockIdx.y;
  const std::int64_t at = y_row * op.spec.rows + first_output + lane;
  const bool writes = part == 0 && lane < min(kTileN, outputs - first_output);
  const Broadcast::IndexOffsets offsets = op.broadcast.offsets(y_row);
  ptx::pdl_wait_and_trigger();

  const auto [expert, x_row] = op.broadcast.source(offsets);
  const X up = writes ? up_at<X>(op, at) : X{};
  const X* token = row_of<X>(params.x, x_row);
  const std::int64_t rows[] = {expert * outputs + min(first_output + lane / 4, outputs - 1),
                               expert * outputs + min(first_output + lane / 4 + 8, outputs - 1)};
  const int columns = expert == kNoId ? 0 : params.x.stride;
  float totals[2] = {};
#pragma unroll 1
  for (int first = part * kSpans * 4 * kScaleK; first < columns;
       first += parts * kSpans * 4 * kScaleK) {
    RowStep<Codec, X> steps[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      steps[span].load(params, rows, token, first + (4 * span + lane % 4) * kScaleK);
    }
    visit_scale_type(typename Codec::ScaleTypes{}, op.spec.format.scale_type, [&]<class T>(T) {
#pragma unroll
      for (auto& step : steps) step.template load_groups<T>(op.weights);
    });
#pragma unroll
    for (const auto& step : steps) step.add_to(totals);
  }

  float (*n_tile_sums)[kTileN] = sums + threadIdx.z * parts;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    totals[half] += __shfl_xor_sync(ptx::kFullMask, totals[half], 1);
    totals[half] += __shfl_xor_sync(ptx::kFullMask, totals[half], 2);
    if (lane % 4 == 0) n_tile_sums[part][lane / 4 + 8 * half] = totals[half];
  }
  __syncthreads();
  if (!writes) return;
  float sum = 0;
  for (int i = 0; i < parts; ++i) sum += n_tile_sums[i][lane];
  write_result(op, at, sum, up);
}

// The grouped GEMM follows a sort. A block owns one M-tile, which is up to 32 rows of the result
// that share an expert, by one to eight N-tiles. It has one stage of as many columns as fit, and
// its warps divide the N-tiles and the scale steps. Lane 4g + t takes run t of a step. Other blocks
// on the SM cover its waits.

/// An M-tile's expert, and the rows that it reads and writes.
struct UnpackedMTile {
  int expert;
  int count;
  int x_rows[UnpackedShape::kTileM];
  int y_rows[UnpackedShape::kTileM];
};

/// Fills a block's stage.
template <class Codec, class X>
class UnpackedLoader {
  static constexpr int kBits = Codec::Code::kBits;

 public:
  __device__ UnpackedLoader(const UnpackedParams& params, const UnpackedMTile& m_tile,
                            std::uint32_t memory, int first_output, int rows)
      : params_(params),
        m_tile_(m_tile),
        memory_(memory),
        first_row_(m_tile.expert * params.op.spec.rows + first_output),
        rows_(rows) {}

  __device__ void load(int first, int count) const {
    load_codes(first, count);
    load_tokens(first, count);
    load_groups(first, count);
    ptx::cp_async_wait_all();
  }

 private:
  /// Calls `visit(row, chunk)` over the block's threads, with a power of two of them for each row.
  template <int kUnroll = 1, class Visit>
  __device__ static void for_each_chunk(int rows, int chunks, const Visit& visit) {
    const int shift = 32 - __clz(chunks - 1);
#pragma unroll kUnroll
    for (int i = threadIdx.x; i < rows << shift; i += UnpackedShape::kThreads) {
      if (const int chunk = i & low_bits(shift); chunk < chunks) visit(i >> shift, chunk);
    }
  }

  __device__ void load_codes(int first, int count) const {
    const int row_bytes = columns_ / 8 * kBits;
    const std::byte* codes = weights_.codes + first_row_ * row_bytes + first / 8 * kBits;
    const auto copy = [&]<int kBytes>() {
      for_each_chunk(rows_, count / 8 * kBits / kBytes, [&](int row, int chunk) {
        const std::uint32_t to = memory_ + row * stage_.code_stride + chunk * kBytes;
        const std::byte* from = codes + (row * row_bytes + chunk * kBytes);
        kBytes == 16 ? ptx::cp_async_16(to, from) : ptx::cp_async_4(to, from);
      });
    };
    params_.wide_codes ? copy.template operator()<16>() : copy.template operator()<4>();
  }

  __device__ void load_tokens(int first, int count) const {
    constexpr int kChunkColumns = 16 / sizeof(X);
    for_each_chunk(m_tile_.count, count / kChunkColumns, [&](int token, int chunk) {
      const std::uint32_t to =
          memory_ + stage_.tokens_start + token * stage_.token_stride + chunk * 16;
      const X* row = row_of<X>(params_.x, m_tile_.x_rows[token]);
      const int column = first + chunk * kChunkColumns;
      params_.x.vectorized ? ptx::cp_async_16(to, row + column)
                           : load_chunk_slowly(to, params_.x, row, column, 0);
    });
  }

  __device__ void load_groups(int first, int count) const {
    const int shift = params_.group_shift;
    const int row_groups = columns_ >> shift;
    const std::int64_t start = first_row_ * row_groups + (first >> shift);
    visit_scale_type(
        typename Codec::ScaleTypes{}, params_.op.spec.format.scale_type, [&]<class T>(T) {
          for_each_chunk<2>(rows_, count >> shift, [&](int row, int group) {
            ptx::shared<float2>(memory_ + stage_.groups_start + row * stage_.group_stride)[group] =
                Run<Codec, X>::template load_group<T>(weights_, start + row * row_groups + group);
          });
        });
  }

  const UnpackedParams& params_;
  const UnpackedMTile& m_tile_;
  const std::uint32_t memory_;
  const std::int64_t first_row_;  ///< among all experts'
  const int rows_;
  const UnpackedStage& stage_ = params_.stage;
  const StoredMatrix& weights_ = params_.op.weights;
  const int columns_ = params_.x.stride;
};

/// One warp's accumulators. Lane 4g + t has rows g and g + 8 of its N-tile, for tokens 2t and the
/// next of each eight. Rows and tokens that the M-tile lacks get sums that mean nothing.
template <class Codec, class X>
class UnpackedWarpMma {
  using R = Run<Codec, X>;
  static constexpr int kScaleK = R::kScaleK;

 public:
  static constexpr int kTokenMmas = UnpackedShape::kTileM / kMmaTokens;

  float sums[kTokenMmas][4] = {};

  /// Adds every `parts`-th step of the stage's `columns`, from step `part` on.
  template <int kUsedMmas>
  __device__ void add(const UnpackedParams& params, std::uint32_t memory, int n_tile, int part,
                      int parts, int columns, int tokens) {
    const UnpackedStage& stage = params.stage;
    const int row = n_tile * kTileN + lane_index() / 4;
#pragma unroll(kUsedMmas == 1 ? 2 : 1)
    for (int step = part * kScaleK; step < columns; step += parts * kScaleK) {
      const int column = step + lane_index() % 4 * R::kColumns;
      typename R::Weights weights;
      float2 groups[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int mine = row + 8 * half;
        R::decode(weights, half,
                  load_run(memory + mine * stage.code_stride, column * R::kBits / 8));
        groups[half] = ptx::shared<float2>(memory + stage.groups_start +
                                           mine * stage.group_stride)[step >> params.group_shift];
      }
#pragma unroll
      for (int m = 0; m < kUsedMmas; ++m) {
        if (m > 0 && m * kMmaTokens >= tokens) break;
        const int token = min(m * kMmaTokens + lane_index() / 4, tokens - 1);
        const auto values = *ptx::shared<typename R::Values>(
            memory + stage.tokens_start + token * stage.token_stride + column * sizeof(X));
        float dots[4] = {};
        float x_sums[4] = {};
        R::multiply(dots, x_sums, weights, values);
#pragma unroll
        for (int i = 0; i < 4; ++i) R::scale_into(sums[m][i], groups[i / 2], dots[i], x_sums[i]);
      }
    }
  }

 private:
  /// Loads the run `at` so many bytes into a row of codes.
  __device__ static std::uint64_t load_run(std::uint32_t row, unsigned at) {
    if constexpr (R::kBytes == 8) {
      return *ptx::shared<std::uint64_t>(row + at);
    } else if constexpr (R::kBytes == 4) {
      return *ptx::shared<std::uint32_t>(row + at);
    } else if constexpr (R::kBytes == 2) {
      return *ptx::shared<std::uint16_t>(row + at);
    } else {
      const auto* words = ptx::shared<std::uint32_t>(row + at / 4 * 4);
      return (words[0] | std::uint64_t{words[1]} << 32) >> at % 4 * 8;
    }
  }
};

/// The block's first warp finds its M-tile. Past the last there are no rows.
__device__ inline void find_m_tile(const UnpackedParams& params, UnpackedMTile& m_tile) {
  const SortedRouting& sorted = params.sorted;
  const int lane = lane_index();
  const SwizzleGroup group =
      blockIdx.y < *sorted.m_tile_count ? sorted.groups[blockIdx.y] : SwizzleGroup{};
  const int skipped = (blockIdx.y - group.first_m_tile) * group.tile_m;
  const int count = min(group.count - skipped, int{group.tile_m});
  if (lane == 0) m_tile.count = count;
  if (lane >= count) return;
  const int row = sorted.pairs[group.first + skipped + lane].pair;
  const auto [expert, x_row] = params.op.broadcast.source(params.first_row + row);
  if (lane == 0) m_tile.expert = expert;
  m_tile.x_rows[lane] = x_row;
  m_tile.y_rows[lane] = params.first_row + row;
}

template <class Codec, class X>
__global__ void __launch_bounds__(UnpackedShape::kThreads, sizeof(X) == 2 ? 4 : 2)
    unpacked_grouped_kernel(const __grid_constant__ UnpackedParams params) {
  using Sums = UnpackedWarpMma<Codec, X>;
  extern __shared__ __align__(16) std::byte stage_memory[];
  __shared__ UnpackedMTile m_tile;

  const UnpackedGemm& op = params.op;
  const int warp = warp_index();
  const int n_tiles = params.stage.n_tiles;
  const int parts = UnpackedShape::kWarps / n_tiles;
  const int block_rows = n_tiles * kTileN;
  const int first_output = blockIdx.x * block_rows;
  const int rows = min(block_rows, static_cast<int>(op.spec.rows) - first_output);
  ptx::pdl_wait_and_trigger();
  if (warp == 0) find_m_tile(params, m_tile);
  __syncthreads();
  const int tokens = m_tile.count;
  if (tokens == 0) return;

  const std::uint32_t memory = ptx::shared_address(stage_memory);
  const UnpackedLoader<Codec, X> loader(params, m_tile, memory, first_output, rows);
  const int n_tile = warp & (n_tiles - 1);
  const int part = warp / n_tiles;
  const int columns = m_tile.expert == kNoId ? 0 : params.x.stride;
  Sums mine;
  for (int first = 0; first < columns; first += params.stage.columns) {
    const int count = min(columns - first, params.stage.columns);
    loader.load(first, count);
    __syncthreads();
    if (tokens <= kMmaTokens) {
      mine.template add<1>(params, memory, n_tile, part, parts, count, tokens);
    } else {
      mine.template add<Sums::kTokenMmas>(params, memory, n_tile, part, parts, count, tokens);
    }
    __syncthreads();
  }

  // The stage becomes [token][part][row], and parts are added in their order.
  auto* sums = ptx::shared<float[UnpackedShape::kSumStride]>(memory);
#pragma unroll
  for (int i = 0; i < 4 * Sums::kTokenMmas; ++i) {
    const int token = i / 4 * kMmaTokens + lane_index() % 4 * 2 + i % 2;
    const int row = lane_index() / 4 + i % 4 / 2 * 8;
    if (token < tokens) sums[token][warp * kTileN + row] = mine.sums[i / 4][i % 4];
  }
  __syncthreads();
  const int row = threadIdx.x & (block_rows - 1);
  if (row >= rows) return;
  for (int token = threadIdx.x / block_rows; token < tokens;
       token += UnpackedShape::kThreads / block_rows) {
    const std::int64_t at = m_tile.y_rows[token] * op.spec.rows + first_output + row;
    float value = 0;
    for (int i = 0; i < parts; ++i) value += sums[token][i * block_rows + row];
    write_result(op, at, value, up_at<X>(op, at));
  }
}

}  // namespace switchglu::cuda
