#pragma once

// The product on weights in MLX's layout, for rows of the result that share no expert.
//
// A block owns one row and some strips, and a strip's warps split its columns. Nothing is staged:
// lane 4g + t loads a whole step of rows g and g + 8, so each lane has a scale of its own. The
// MMA's places for tokens keep the four apart, since only lane 4 * 2t + t loads the token:
//
//   a span     | step: lanes t = 0 | t = 1 | t = 2 | t = 3 |
//   place 0    |       token       |   0   |   0   |   0   |
//   place 2    |         0         | token |   0   |   0   |     and so on

#include "cuda/in_place_run.cuh"

namespace switchglu::cuda {

/// A lane's step, from loading it to adding it.
template <class Codec, class X>
class RowStep {
  using R = Run<Codec, X>;
  static constexpr int kWords = R::kBytes;  // four runs

 public:
  /// `rows` count among all experts'. A step past the last adds nothing.
  __device__ void fetch(const InPlaceProduct& product, const std::int64_t (&rows)[2],
                        const X* token, int column) {
    exists_ = column < product.x.pitch;
    column = exists_ ? column : 0;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const std::int64_t first = rows[half] * product.x.pitch + column;
      const std::byte* codes = product.gather.weights.codes + (first >> 3) * R::kBits;
      groups_at_[half] = first >> product.group_shift;
      constexpr int kVector = 4 * words_per_vector(kWords);
      product.wide_codes ? copy<kVector>(words_[half], codes) : copy<4>(words_[half], codes);
    }
    if (exists_ && lane_index() / 4 == lane_index() % 4 * 2) {
      product.x.vectorized ? copy<16>(values_, token + column)
                           : copy<sizeof(X)>(values_, token + column);
    }
  }

  template <class Scale>
  __device__ void fetch_groups(const StoredMatrix& weights) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      groups_[half] = R::template load_group<Scale>(weights, groups_at_[half]);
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
  /// In loads of `kBytes`.
  template <int kBytes, class T>
  __device__ static void copy(T& to, const void* from) {
    struct alignas(kBytes) Piece {
      std::conditional_t<kBytes == 2, std::uint16_t, std::uint32_t> parts[ceil_div(kBytes, 4)];
    } pieces[sizeof(T) / kBytes];
#pragma unroll
    for (unsigned i = 0; i < sizeof(T) / kBytes; ++i)
      pieces[i] = static_cast<const Piece*>(from)[i];
    memcpy(&to, pieces, sizeof(T));
  }

  bool exists_;
  std::uint32_t words_[2][kWords];
  typename R::Values values_[4] = {};
  std::int64_t groups_at_[2];
  float2 groups_[2];
};

template <class Codec, class X>
__global__ void __launch_bounds__(kInPlaceWarps* kWarpSize, sizeof(X) == 2 ? 3 : 1)
    in_place_row_kernel(const __grid_constant__ InPlaceProduct product) {
  constexpr int kStep = Run<Codec, X>::kStep;
  constexpr int kSpans = Codec::Code::kBits <= 4 ? 2 : 1;  // in flight in a warp
  __shared__ float sums[kInPlaceWarps][kStripRows];

  const Gather& gather = product.gather;
  const int lane = lane_index();
  const int part = uniform(threadIdx.y);
  const int parts = blockDim.y;
  const int first_output = (blockIdx.x * blockDim.z + threadIdx.z) * kStripRows;
  const int outputs = static_cast<int>(gather.spec.rows);
  const int y_row = product.first_row + blockIdx.y;
  const std::int64_t at = y_row * gather.spec.rows + first_output + lane;
  const bool writes = part == 0 && lane < min(kStripRows, outputs - first_output);
  const Broadcast::Place place = gather.broadcast.place(y_row);
  ptx::await_previous_kernel();

  const auto [expert, x_row] = gather.broadcast.source(place);
  const X up = writes ? up_at<X>(gather, at) : X{};
  const X* token = row_of<X>(product.x, x_row);
  const std::int64_t rows[] = {expert * outputs + min(first_output + lane / 4, outputs - 1),
                               expert * outputs + min(first_output + lane / 4 + 8, outputs - 1)};
  const int columns = expert == kNowhere ? 0 : product.x.pitch;
  float totals[2] = {};
#pragma unroll 1
  for (int first = part * kSpans * 4 * kStep; first < columns;
       first += parts * kSpans * 4 * kStep) {
    RowStep<Codec, X> steps[kSpans];
#pragma unroll
    for (int span = 0; span < kSpans; ++span) {
      steps[span].fetch(product, rows, token, first + (4 * span + lane % 4) * kStep);
    }
    visit_scale_type(typename Codec::ScaleTypes{}, gather.spec.format.scale_type, [&]<class T>(T) {
#pragma unroll
      for (auto& step : steps) step.template fetch_groups<T>(gather.weights);
    });
#pragma unroll
    for (const auto& step : steps) step.add_to(totals);
  }

  float (*strip_sums)[kStripRows] = sums + threadIdx.z * parts;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    totals[half] += __shfl_xor_sync(ptx::kWholeWarp, totals[half], 1);
    totals[half] += __shfl_xor_sync(ptx::kWholeWarp, totals[half], 2);
    if (lane % 4 == 0) strip_sums[part][lane / 4 + 8 * half] = totals[half];
  }
  __syncthreads();
  if (!writes) return;
  float sum = 0;
  for (int i = 0; i < parts; ++i) sum += strip_sums[i][lane];
  write_result(gather, at, sum, up);
}

}  // namespace switchglu::cuda
