// From MLX's layout to layout.h's. A block owns one slab, and a thread one word at a time.

#include <algorithm>
#include <vector>

#include "core/arena.h"
#include "cuda/pack.h"
#include "cuda/runtime.h"
#include "cuda/warp.cuh"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kStagingBytes = 2 << 20;

/// Some whole strips of one expert, staged on the device as they were stored.
struct Piece {
  Layout layout;
  std::byte* codes;
  std::byte* scales;  ///< from the piece's first row's on
  std::byte* offsets;
  int first_row;
  int rows;
  bool is_scattered;
  DType magnitude_type;  ///< of the scales, or of unscaled weights
  std::byte* out;
  std::int8_t* ranges;
};

/// Where a row of the piece has its first group.
__device__ int first_group(const Piece& piece, int row) {
  return row * (piece.layout.columns >> piece.layout.slab.group_shift);
}

/// One of the two 16-bit halves of a lane's word.
__device__ std::uint32_t gather_half(const Piece& piece, int strip, int tile, int lane, int word,
                                     int side) {
  const Layout& layout = piece.layout;
  const int bits = layout.slab.bits;
  std::uint32_t half = 0;
  for (int couple = 16 * word / bits; couple * bits < 16 * (word + 1); ++couple) {
    const int row = strip * kStripRows + lane / 4 * 2 + couple % 2;
    const int column = tile * kTileColumns + couple / 2 * 8 + lane % 4 * 2 + side;
    if (row >= piece.rows || column >= layout.columns) continue;
    const std::uint32_t code =
        read_code(piece.codes, bits, std::int64_t{row} * layout.columns + column);
    const int position = couple * bits - 16 * word;
    half |= position < 0 ? code >> -position : code << position;
  }
  return half & 0xFFFF;
}

__device__ std::uint32_t scatter(std::uint32_t word) {
  std::uint32_t scattered = 0;
#pragma unroll
  for (int bit = 0; bit < 16; ++bit) {
    const std::uint32_t both = word >> bit & 0x10001;
    scattered |= __funnelshift_l(both, both, scattered_place(bit / 4, bit % 4));
  }
  return scattered;
}

__device__ void copy_groups(const Piece& piece, const std::byte* from, std::byte* to, int bytes,
                            int element_bytes) {
  const Layout& layout = piece.layout;
  for (int at = threadIdx.x; at < bytes; at += kThreads) {
    const int groups = layout.columns >> layout.slab.group_shift;
    const int element = at / element_bytes;
    const int row = blockIdx.y * kStripRows + element % kStripRows;
    const int group = (blockIdx.x * slab_columns(layout.slab.bits) >> layout.slab.group_shift) +
                      element / kStripRows;
    const bool exists = row < piece.rows && group < groups;
    to[at] = exists ? from[(first_group(piece, row) + group) * element_bytes + at % element_bytes]
                    : std::byte{};
  }
}

__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Piece piece) {
  const Layout& layout = piece.layout;
  const int slab = blockIdx.x;
  const int strip = blockIdx.y;
  std::byte* out = piece.out + layout.strip_at(0, strip) + slab * layout.slab.bytes;
  copy_groups(piece, piece.scales, out, layout.slab.offsets_at, size_of(layout.slab.scale_type));
  copy_groups(piece, piece.offsets, out + layout.slab.offsets_at,
              layout.slab.tiles_at - layout.slab.offsets_at, size_of(layout.slab.offset_type));

  auto* words = reinterpret_cast<std::uint32_t*>(out + layout.slab.tiles_at);
  const int tile_words = tile_bytes(layout.slab.bits) / 4;
  const int bytes = min(layout.slab.bytes, layout.strip_bytes - slab * layout.slab.bytes);
  const int vector = words_per_vector(layout.slab.bits);
  for (int i = threadIdx.x; i < (bytes - layout.slab.tiles_at) / 4; i += kThreads) {
    const int tile = slab * tiles_per_slab(layout.slab.bits) + i / tile_words;
    const int lane = i / vector % kWarpSize;
    const int word = i % tile_words / (vector * kWarpSize) * vector + i % vector;
    const std::uint32_t both = gather_half(piece, strip, tile, lane, word, 0) |
                               gather_half(piece, strip, tile, lane, word, 1) << 16;
    words[i] = piece.is_scattered ? scatter(both) : both;
  }
}

/// A warp owns a row.
__global__ void __launch_bounds__(kThreads) range_kernel(const __grid_constant__ Piece piece) {
  constexpr int kLeast = -100;  // so that a gain, and its inverse, are normal in float32
  constexpr int kMost = 120;
  const Layout& layout = piece.layout;
  const Slab& slab = layout.slab;
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const auto largest_of = [&](const std::byte* values, DType dtype, std::int64_t first, int count) {
    float largest = 0;
    for (int i = lane_index(); i < count && row < piece.rows; i += kWarpSize) {
      largest = fmaxf(largest, fabsf(read_float(values, dtype, first + i)));
    }
    return largest;
  };
  const int groups = layout.columns >> slab.group_shift;
  float largest =
      slab.tiles_at == 0
          ? largest_of(piece.codes, piece.magnitude_type, std::int64_t{row} * layout.columns,
                       layout.columns)
          : largest_of(piece.scales, piece.magnitude_type, first_group(piece, row), groups);
  if (slab.tiles_at > slab.offsets_at) {
    const float offset =
        largest_of(piece.offsets, slab.offset_type, first_group(piece, row), groups);
    largest = fmaxf(largest, ldexpf(offset, -slab.bits));
  }
  const int range =
      static_cast<int>(__reduce_max_sync(ptx::kWholeWarp, bits_of(largest)) >> 23) - 126;
  if (lane_index() == 0) piece.ranges[row] = min(max(range, kLeast), kMost);
}

void pack_strips(const MatrixSpec& spec, int first, std::span<const HostMatrix> experts,
                 const Matrix& matrix) {
  const Layout layout(spec);
  const auto scale_bytes = static_cast<std::int64_t>(spec.format.scale_bytes());
  const auto offset_bytes = static_cast<std::int64_t>(spec.format.offset_bytes());
  const int strips = std::clamp<int>(kStagingBytes / layout.strip_bytes, 1, layout.strips);
  const int most_rows = strips * kStripRows;

  Piece piece{};
  piece.layout = layout;
  piece.is_scattered = is_scattered(spec.format);
  const CodecInfo& codec = spec.format.info();
  piece.magnitude_type = codec.is_scaled() ? spec.format.scale_type : codec.code_type.value();
  const auto stage_in = [&](void* buffer) {
    Arena arena(buffer);
    piece.codes = arena.take<std::byte>(most_rows * spec.row_bytes());
    piece.scales = arena.take<std::byte>(most_rows * spec.groups() * scale_bytes);
    piece.offsets = arena.take<std::byte>(most_rows * spec.groups() * offset_bytes);
    return arena.used();
  };
  const std::shared_ptr<void> staging = device_memory(stage_in(nullptr));
  stage_in(staging.get());

  for (int expert = first; expert < first + std::ssize(experts); ++expert) {
    const StoredMatrix& stored = experts[expert - first];
    for (piece.first_row = 0; piece.first_row < layout.rows; piece.first_row += most_rows) {
      piece.rows = std::min(most_rows, layout.rows - piece.first_row);
      piece.out = matrix.strips + layout.strip_at(expert, piece.first_row / kStripRows);
      piece.ranges = matrix.ranges + std::int64_t{expert} * layout.padded_rows() + piece.first_row;
      const StoredMatrix rows = stored.from_row(spec, piece.first_row);
      upload(piece.codes, rows.codes, piece.rows * spec.row_bytes());
      upload(piece.scales, rows.scales, piece.rows * spec.groups() * scale_bytes);
      upload(piece.offsets, rows.offsets, piece.rows * spec.groups() * offset_bytes);
      pack_kernel<<<dim3(layout.slabs, ceil_div(piece.rows, kStripRows)), kThreads>>>(piece);
      range_kernel<<<round_up(piece.rows, kStripRows) / (kThreads / kWarpSize), kThreads>>>(piece);
      check(cudaGetLastError(), "launching the repacking");
    }
  }
  check(cudaStreamSynchronize(nullptr), "repacking");
}

}  // namespace

void pack(const MatrixSpec& spec, int first, std::span<const HostMatrix> experts,
          const Matrix& matrix) {
  const int padded_rows = Layout(spec).padded_rows();
  for (std::int64_t expert = first; const StoredMatrix& stored : experts) {
    if (matrix.global_scales != nullptr) {
      upload(matrix.global_scales + expert, &stored.global_scale, sizeof(float));
    }
    if (matrix.biases != nullptr) {
      std::vector<float> biases(padded_rows);
      for (int row = 0; row < spec.rows; ++row) {
        biases[row] = read_float(stored.bias, stored.bias_type, row);
      }
      upload(matrix.biases + expert * padded_rows, biases.data(), padded_rows * sizeof(float));
    }
    ++expert;
  }
  pack_strips(spec, first, experts, matrix);
}

int compiled_architecture() {
  cudaFuncAttributes attributes{};
  const cudaError_t status = cudaFuncGetAttributes(&attributes, pack_kernel);
  if (status == cudaErrorNoKernelImageForDevice || status == cudaErrorInvalidDeviceFunction) {
    cudaGetLastError();
    return 0;
  }
  check(status, "opening the device");
  return attributes.ptxVersion;
}

}  // namespace switchglu::cuda
