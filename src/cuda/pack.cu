// Loading on the GPU: the conversions, and packing to layout.h's layout and back.

#include <algorithm>

#include "cuda/operators.h"
#include "cuda/pack.cuh"
#include "ops/convert.h"

namespace switchglu::cuda {

namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kStagingBytes = 2 << 20;

/// A block owns one K-tile.
__global__ void __launch_bounds__(kPackThreads) pack_kernel(const __grid_constant__ Staged staged) {
  pack_k_tile(staged, {static_cast<int>(blockIdx.y), static_cast<int>(blockIdx.x)});
}

/// A warp writes a row's exponent and its learned bias, and the first also the global scale.
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ Staged staged) {
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const int exponent = row_exponent(largest_magnitude(staged, row));
  if (lane_index() != 0) return;
  staged.row_exponents[row] = exponent;
  if (row == 0 && staged.global_scale != nullptr) *staged.global_scale = staged.from.global_scale;
  if (staged.float_biases != nullptr) {
    staged.float_biases[row] =
        row < staged.rows ? read_float(staged.from.bias, staged.from.bias_type, row) : 0;
  }
}

/// One expert's packed matrix.
struct Packed {
  Layout layout;
  const std::byte* n_tiles;
  CodeOrder order;

  __device__ const std::byte* k_tile_of(int row, int column) const {
    return n_tiles + layout.n_tile_start(row / kTileN) +
           column / tile_k(layout.k_tile.bits) * layout.k_tile.bytes;
  }

  __device__ const std::byte* subtile_of(int row, int column) const {
    const int bits = layout.k_tile.bits;
    return k_tile_of(row, column) + layout.k_tile.codes_start +
           column / kSubtileK % subtiles_per_k_tile(bits) * subtile_bytes(bits);
  }

  /// Returns bit `bit` of a weight's code.
  __device__ unsigned code_bit(int row, int column, int bit) const {
    const int bits = layout.k_tile.bits;
    const int lane = row % kTileN / 2 * 4 + column % 8 / 2;
    const int pair = column % kSubtileK / 8 * 2 + row % 2;
    const int position = pair * bits + bit;  // in the left or the right bit stream
    const int word = position / 16;
    const int place = order.is_scattered ? scattered_bit(pair % 4, bit) : position % 16;

    const auto* words = reinterpret_cast<const std::uint32_t*>(subtile_of(row, column));
    const std::uint32_t both = words[word_index(bits, lane, word)];
    return both >> (place + 16 * (column % 2)) % 32 & 1;
  }
};

struct CodeByte {
  Packed packed;

  __device__ std::byte operator()(int row, int at) const {
    const int bits = packed.layout.k_tile.bits;
    if (packed.order.is_looked_up()) {
      const int width = subtile_bytes(bits) / kTileN;
      return packed.subtile_of(
          row, at / width *
                   kSubtileK)[looked_up_byte(packed.order.family, bits, row % kTileN, at % width)];
    }
    unsigned byte = 0;
    for (int i = 0; i < 8; ++i)
      byte |= packed.code_bit(row, (8 * at + i) / bits, (8 * at + i) % bits) << i;
    return static_cast<std::byte>(byte);
  }
};

/// A byte of the scales or offsets that start at `start` in each K-tile.
struct GroupByte {
  Packed packed;
  int start;
  int element_bytes;

  __device__ std::byte operator()(int row, int at) const {
    const KTileLayout& k_tile = packed.layout.k_tile;
    const int column = at / element_bytes << k_tile.group_shift;
    const int group = column % tile_k(k_tile.bits) >> k_tile.group_shift;
    return packed.k_tile_of(
        row, column)[start + (group * kTileN + row % kTileN) * element_bytes + at % element_bytes];
  }
};

struct ZeroPointByte {
  Packed packed;

  __device__ std::byte operator()(int row, int at) const {
    const KTileLayout& k_tile = packed.layout.k_tile;
    if (!k_tile.has_zero_points()) return std::byte{kSymmetricZeroPoint};
    const int column = at << k_tile.group_shift;
    const int group = column % tile_k(k_tile.bits) >> k_tile.group_shift;
    const std::byte* points = packed.k_tile_of(row, column) + k_tile.offsets_start;
    return points[group / 2 * kTileN + row % kTileN] >> group % 2 * 4 & std::byte{15};
  }
};

template <class ByteOf>
struct UnpackBytes {
  Extent extent;
  ByteOf byte_of;
  std::byte* to;

  __device__ void operator()(std::int64_t row, std::int64_t at) const {
    to[row * extent.columns + at] = byte_of(row, at);
  }
};

template <class Op>
__global__ void __launch_bounds__(kThreads) convert_kernel(const __grid_constant__ Op op) {
  const std::int64_t index = std::int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const std::int64_t row = index / op.extent.columns;
  if (row < op.extent.rows) op(row, index - row * op.extent.columns);
}

template <class Op>
void launch_conversion(const Op& op) {
  const std::int64_t count = op.extent.rows * op.extent.columns;
  if (count > 0) convert_kernel<<<ceil_div(count, kThreads), kThreads>>>(op);
  check(cudaGetLastError(), "converting weights");
}

/// Returns `count` rows of a matrix from `first` on, which it copies unless this device holds them.
OwnedMatrix stage_rows(const MatrixSpec& spec, const OwnedMatrix& matrix, int first, int count) {
  const auto bias_bytes = static_cast<std::int64_t>(spec.has_bias ? size_of(matrix.bias_type) : 0);
  OwnedMatrix rows{matrix.from_row(spec, first), Device::cuda(current_device())};
  rows.bias = matrix.bias + first * bias_bytes;
  rows.bias_type = matrix.bias_type;
  if (matrix.device == rows.device) return rows;
  const auto stage = [&](MatrixMember member, std::int64_t bytes) {
    const std::byte* from = rows.*member;
    if (bytes > 0) copy(rows.allocate(member, bytes), from, bytes);
  };
  for (const auto& [member, row_bytes] : parts_of(spec)) stage(member, count * row_bytes);
  stage(&StoredMatrix::bias, count * bias_bytes);
  return rows;
}

}  // namespace

void convert(const Conversion& conversion) {
  std::visit([](const auto* op) { launch_conversion(*op); }, conversion);
}

void pack(const MatrixSpec& spec, std::span<const OwnedMatrix> experts, std::byte* out,
          std::int64_t slot_bytes) {
  const Layout layout(spec);
  const int max_rows =
      std::clamp<int>(kStagingBytes / layout.n_tile_bytes, 1, layout.n_tiles) * kTileN;
  Staged staged = Staged::of(spec);
  for (const OwnedMatrix& stored : experts) {
    const WeightParts parts({spec, std::exchange(out, out + slot_bytes)});
    for (int first = 0; first < layout.n; first += max_rows) {
      staged.rows = std::min(max_rows, layout.n - first);
      const OwnedMatrix rows = stage_rows(spec, stored, first, staged.rows);
      staged.from = rows.view();
      staged.out = parts.tiles + layout.n_tile_start(first / kTileN);
      staged.row_exponents = parts.row_exponents + first;
      staged.float_biases = spec.has_bias ? parts.biases + first : nullptr;
      staged.global_scale = parts.global_scale;
      pack_kernel<<<dim3(layout.k_tiles, ceil_div(staged.rows, kTileN)), kPackThreads>>>(staged);
      row_kernel<<<round_up(staged.rows, kTileN) / (kThreads / kWarpSize), kThreads>>>(staged);
      check(cudaGetLastError(), "launching the repacking");
    }
  }
  check(cudaStreamSynchronize(nullptr), "repacking");
}

OwnedMatrix unpack(const MatrixSpec& spec, const std::byte* data) {
  const WeightParts parts({spec, data});
  const Packed packed{Layout(spec), parts.tiles, CodeOrder::of(spec.format)};
  OwnedMatrix matrix{{}, Device::cuda(current_device())};
  const auto restore = [&]<class ByteOf>(const StoredPart& part, const ByteOf& byte_of) {
    launch_conversion(
        UnpackBytes<ByteOf>{{spec.rows, part.row_bytes},
                            byte_of,
                            matrix.allocate(part.member, spec.rows * part.row_bytes)});
  };
  const auto [codes, scales, offsets] = parts_of(spec);
  restore(codes, CodeByte{packed});
  restore(scales, GroupByte{packed, 0, static_cast<int>(spec.format.scale_bytes())});
  if (spec.format.info().has_zero_points) {
    restore(offsets, ZeroPointByte{packed});
  } else {
    restore(offsets, GroupByte{packed, packed.layout.k_tile.offsets_start,
                               static_cast<int>(spec.format.offset_bytes())});
  }
  if (parts.global_scale != nullptr) copy(&matrix.global_scale, parts.global_scale, sizeof(float));
  matrix.bias = reinterpret_cast<const std::byte*>(parts.biases);
  return matrix;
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
