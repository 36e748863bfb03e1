#pragma once

// The product on weights in MLX's layout, after a sort.
//
// A block owns one job, which is up to 32 rows of the result that share an expert, and from one to
// eight strips. It stages as many columns as fit, and its warps share out strips and steps. Lane
// 4g + t takes run t of a step. Other blocks on the multiprocessor cover its waits.

#include "cuda/in_place_row_kernel.cuh"
#include "cuda/in_place_run.cuh"

namespace switchglu::cuda {

inline constexpr int kInPlaceThreads = kInPlaceWarps * kWarpSize;

/// A job's expert, and the rows that it reads and writes.
struct InPlaceJob {
  int expert;
  int count;
  int x_rows[kInPlaceTokens];
  int y_rows[kInPlaceTokens];
};

/// Fills a block's stage.
template <class Codec, class X>
class InPlaceFetcher {
  static constexpr int kBits = Codec::Code::kBits;

 public:
  __device__ InPlaceFetcher(const InPlaceProduct& product, const InPlaceJob& job,
                            std::uint32_t memory, int first_output, int rows)
      : product_(product),
        job_(job),
        memory_(memory),
        first_row_(job.expert * product.gather.spec.rows + first_output),
        rows_(rows) {}

  __device__ void fetch(int first, int count) const {
    fetch_codes(first, count);
    fetch_tokens(first, count);
    fetch_groups(first, count);
    ptx::wait_for_copies();
  }

 private:
  /// Calls `visit(row, piece)` over the block's threads, with a power of two of them for each row.
  template <int kUnroll = 1, class Visit>
  __device__ static void for_each_piece(int rows, int pieces, const Visit& visit) {
    const int shift = 32 - __clz(pieces - 1);
#pragma unroll kUnroll
    for (int i = threadIdx.x; i < rows << shift; i += kInPlaceThreads) {
      if (const int piece = i & low_bits(shift); piece < pieces) visit(i >> shift, piece);
    }
  }

  __device__ void fetch_codes(int first, int count) const {
    const int row_bytes = columns_ / 8 * kBits;
    const std::byte* codes = weights_.codes + first_row_ * row_bytes + first / 8 * kBits;
    const auto copy = [&]<int kBytes>() {
      for_each_piece(rows_, count / 8 * kBits / kBytes, [&](int row, int piece) {
        const std::uint32_t to = memory_ + row * stage_.code_pitch + piece * kBytes;
        const std::byte* from = codes + (row * row_bytes + piece * kBytes);
        kBytes == 16 ? ptx::copy_16(to, from) : ptx::copy_4(to, from);
      });
    };
    product_.wide_codes ? copy.template operator()<16>() : copy.template operator()<4>();
  }

  __device__ void fetch_tokens(int first, int count) const {
    constexpr int kPieceColumns = 16 / sizeof(X);
    for_each_piece(job_.count, count / kPieceColumns, [&](int token, int piece) {
      const std::uint32_t to = memory_ + stage_.tokens_at + token * stage_.token_pitch + piece * 16;
      const X* row = row_of<X>(product_.x, job_.x_rows[token]);
      const int column = first + piece * kPieceColumns;
      product_.x.vectorized ? ptx::copy_16(to, row + column)
                            : stage_slowly(to, product_.x, row, column, 0);
    });
  }

  __device__ void fetch_groups(int first, int count) const {
    const int shift = product_.group_shift;
    const int row_groups = columns_ >> shift;
    const std::int64_t start = first_row_ * row_groups + (first >> shift);
    visit_scale_type(
        typename Codec::ScaleTypes{}, product_.gather.spec.format.scale_type, [&]<class T>(T) {
          for_each_piece<2>(rows_, count >> shift, [&](int row, int group) {
            ptx::shared<float2>(memory_ + stage_.groups_at + row * stage_.group_pitch)[group] =
                Run<Codec, X>::template load_group<T>(weights_, start + row * row_groups + group);
          });
        });
  }

  const InPlaceProduct& product_;
  const InPlaceJob& job_;
  const std::uint32_t memory_;
  const std::int64_t first_row_;  ///< among all experts'
  const int rows_;
  const InPlaceStage& stage_ = product_.stage;
  const StoredMatrix& weights_ = product_.gather.weights;
  const int columns_ = product_.x.pitch;
};

/// One warp's sums. Lane 4g + t has rows g and g + 8 of its strip, for tokens 2t and the next of
/// each tile. Rows and tokens that the job lacks get sums that mean nothing.
template <class Codec, class X>
class InPlaceSums {
  using R = Run<Codec, X>;
  static constexpr int kStep = R::kStep;

 public:
  static constexpr int kTiles = kInPlaceTokens / kTokenTile;

  float sums[kTiles][4] = {};

  /// Adds every `parts`-th step of the stage's `columns`, from step `part` on.
  template <int kUsedTiles>
  __device__ void add(const InPlaceProduct& product, std::uint32_t memory, int strip, int part,
                      int parts, int columns, int tokens) {
    const InPlaceStage& stage = product.stage;
    const int row = strip * kStripRows + lane_index() / 4;
#pragma unroll(kUsedTiles == 1 ? 2 : 1)
    for (int step = part * kStep; step < columns; step += parts * kStep) {
      const int column = step + lane_index() % 4 * R::kColumns;
      typename R::Weights weights;
      float2 groups[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int mine = row + 8 * half;
        R::decode(weights, half, load_run(memory + mine * stage.code_pitch, column * R::kBits / 8));
        groups[half] = ptx::shared<float2>(memory + stage.groups_at +
                                           mine * stage.group_pitch)[step >> product.group_shift];
      }
#pragma unroll
      for (int tile = 0; tile < kUsedTiles; ++tile) {
        if (tile > 0 && tile * kTokenTile >= tokens) break;
        const int token = min(tile * kTokenTile + lane_index() / 4, tokens - 1);
        const auto values = *ptx::shared<typename R::Values>(
            memory + stage.tokens_at + token * stage.token_pitch + column * sizeof(X));
        float dots[4] = {};
        float x_sums[4] = {};
        R::multiply(dots, x_sums, weights, values);
#pragma unroll
        for (int i = 0; i < 4; ++i) R::scale_into(sums[tile][i], groups[i / 2], dots[i], x_sums[i]);
      }
    }
  }

 private:
  /// The run `at` so many bytes into a row of codes.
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

/// The block's first warp finds its job. Past the last there are no rows.
__device__ inline void find_job(const InPlaceProduct& product, InPlaceJob& job) {
  const Schedule& schedule = product.schedule;
  const int lane = lane_index();
  const Band band = blockIdx.y < *schedule.job_count ? schedule.bands[blockIdx.y] : Band{};
  const int skipped = (blockIdx.y - band.first_job) * band.job_tokens;
  const int count = min(band.count - skipped, int{band.job_tokens});
  if (lane == 0) job.count = count;
  if (lane >= count) return;
  const int row = schedule.pairs[band.first + skipped + lane].pair;
  const auto [expert, x_row] = product.gather.broadcast.source(product.first_row + row);
  if (lane == 0) job.expert = expert;
  job.x_rows[lane] = x_row;
  job.y_rows[lane] = product.first_row + row;
}

template <class Codec, class X>
__global__ void __launch_bounds__(kInPlaceThreads, sizeof(X) == 2 ? 4 : 2)
    in_place_kernel(const __grid_constant__ InPlaceProduct product) {
  using Sums = InPlaceSums<Codec, X>;
  extern __shared__ __align__(16) std::byte stage_memory[];
  __shared__ InPlaceJob job;

  const Gather& gather = product.gather;
  const int warp = warp_index();
  const int strips = product.stage.strips;
  const int parts = kInPlaceWarps / strips;
  const int block_rows = strips * kStripRows;
  const int first_output = blockIdx.x * block_rows;
  const int rows = min(block_rows, static_cast<int>(gather.spec.rows) - first_output);
  ptx::await_previous_kernel();
  if (warp == 0) find_job(product, job);
  __syncthreads();
  const int tokens = job.count;
  if (tokens == 0) return;

  const std::uint32_t memory = ptx::shared_address(stage_memory);
  const InPlaceFetcher<Codec, X> fetcher(product, job, memory, first_output, rows);
  const int strip = warp & (strips - 1);
  const int part = warp / strips;
  const int columns = job.expert == kNowhere ? 0 : product.x.pitch;
  Sums mine;
  for (int first = 0; first < columns; first += product.stage.columns) {
    const int count = min(columns - first, product.stage.columns);
    fetcher.fetch(first, count);
    __syncthreads();
    if (tokens <= kTokenTile) {
      mine.template add<1>(product, memory, strip, part, parts, count, tokens);
    } else {
      mine.template add<Sums::kTiles>(product, memory, strip, part, parts, count, tokens);
    }
    __syncthreads();
  }

  // The stage becomes [token][part][row], and parts are added in their order.
  auto* sums = ptx::shared<float[kInPlaceSumPitch]>(memory);
#pragma unroll
  for (int i = 0; i < 4 * Sums::kTiles; ++i) {
    const int token = i / 4 * kTokenTile + lane_index() % 4 * 2 + i % 2;
    const int row = lane_index() / 4 + i % 4 / 2 * 8;
    if (token < tokens) sums[token][warp * kStripRows + row] = mine.sums[i / 4][i % 4];
  }
  __syncthreads();
  const int row = threadIdx.x & (block_rows - 1);
  if (row >= rows) return;
  for (int token = threadIdx.x / block_rows; token < tokens;
       token += kInPlaceThreads / block_rows) {
    const std::int64_t at = job.y_rows[token] * gather.spec.rows + first_output + row;
    float value = 0;
    for (int i = 0; i < parts; ++i) value += sums[token][i * block_rows + row];
    write_result(gather, at, value, up_at<X>(gather, at));
  }
}

template <class X>
Entry<InPlaceProduct> in_place_entry(const Format& format, bool is_sorted) {
  return visit_codec(format, [&]<class Codec>(Codec) -> Entry<InPlaceProduct> {
    if constexpr (kIsScaled<Codec>) {
      return is_sorted ? in_place_kernel<Codec, X> : in_place_row_kernel<Codec, X>;
    } else {
      return nullptr;
    }
  });
}

}  // namespace switchglu::cuda
