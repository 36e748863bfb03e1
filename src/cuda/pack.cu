// Loading on the GPU: the conversions, and packing to layout.h's layout and back.

#include <algorithm>

#include "cuda/operators.h"
#include "cuda/ptx/warp.cuh"
#include "formats/codec_list.h"
#include "ops/convert.h"

namespace switchglu::cuda {

namespace {

constexpr int kThreads = 128;
constexpr std::int64_t kStagingBytes = 2 << 20;

/// How a subtile holds a codec's codes.
struct CodeOrder {
  CodeFamily family;
  bool is_scattered;

  static CodeOrder of(const Format& format) {
    return visit_codec(format, []<class Codec>(Codec) {
      return CodeOrder{Codec::Code::kFamily, kIsScattered<typename Codec::Code>};
    });
  }

  __device__ bool is_looked_up() const {
    return family == CodeFamily::kTable || family == CodeFamily::kGrid;
  }
};

/// Some whole N-tiles of one expert, still unpacked, in this device's memory.
struct Staged {
  Layout layout;
  StoredMatrix from;
  int rows;
  CodeOrder order;
  int scale_bytes;
  DType magnitude_type;  ///< of the scales, or of unscaled weights
  SuperBlock super_block;
  std::byte* out;
  std::int8_t* row_exponents;
  float* float_biases;  ///< or null
  float* global_scale;  ///< or null
};

/// Returns the index of a row's first group.
__device__ int first_group(const Staged& staged, int row) {
  return row * (staged.layout.k >> staged.layout.k_tile.group_shift);
}

/// Returns one of the two 16-bit halves of a lane's word.
__device__ std::uint32_t gather_half(const Staged& staged, int n_tile, int subtile, int lane,
                                     int word, int side) {
  const Layout& layout = staged.layout;
  const int bits = layout.k_tile.bits;
  std::uint32_t half = 0;
  for (int pair = 16 * word / bits; pair * bits < 16 * (word + 1); ++pair) {
    const int row = n_tile * kTileN + lane / 4 * 2 + pair % 2;
    const int column = subtile * kSubtileK + pair / 2 * 8 + lane % 4 * 2 + side;
    if (row >= staged.rows || column >= layout.k) continue;
    const std::uint32_t code =
        read_code(staged.from.codes, bits, std::int64_t{row} * layout.k + column);
    const int position = pair * bits - 16 * word;
    half |= position < 0 ? code >> -position : code << position;
  }
  return half & 0xFFFF;
}

__device__ std::uint32_t scatter(std::uint32_t word) {
  std::uint32_t scattered = 0;
#pragma unroll
  for (int bit = 0; bit < 16; ++bit) {
    const std::uint32_t both = word >> bit & 0x10001;
    scattered |= __funnelshift_l(both, both, scattered_bit(bit / 4, bit % 4));
  }
  return scattered;
}

/// Returns the index of a group of the block's K-tile in the unpacked arrays, or -1 for padding.
__device__ int group_index(const Staged& staged, int row_in_tile, int group_in_tile) {
  const Layout& layout = staged.layout;
  const int row = blockIdx.y * kTileN + row_in_tile;
  const int k_tile_groups = tile_k(layout.k_tile.bits) >> layout.k_tile.group_shift;
  const int group = blockIdx.x * k_tile_groups + group_in_tile;
  const bool exists = row < staged.rows && group_in_tile < k_tile_groups &&
                      group < layout.k >> layout.k_tile.group_shift;
  return exists ? first_group(staged, row) + group : -1;
}

__device__ void copy_groups(const Staged& staged, const std::byte* from, std::byte* to, int bytes,
                            int element_bytes) {
  for (int at = threadIdx.x; at < bytes; at += kThreads) {
    const int element = at / element_bytes;
    const int group = group_index(staged, element % kTileN, element / kTileN);
    to[at] = group < 0 ? std::byte{} : from[group * element_bytes + at % element_bytes];
  }
}

__device__ void pack_zero_points(const Staged& staged, std::byte* to, int bytes) {
  for (int at = threadIdx.x; at < bytes; at += kThreads) {
    const auto nibble = [&](int side) {
      const int group = group_index(staged, at % kTileN, at / kTileN * 2 + side);
      return group < 0 ? std::byte{} : staged.from.offsets[group] << 4 * side;
    };
    to[at] = nibble(0) | nibble(1);
  }
}

/// Packs the block's K-tile of codes that are looked up.
__device__ void pack_bytes(const Staged& staged, std::byte* to, int bytes) {
  const int bits = staged.layout.k_tile.bits;
  const int row_bytes = staged.layout.k * bits / 8;
  const int width = subtile_bytes(bits) / kTileN;
  for (int at = threadIdx.x; at < bytes; at += kThreads) {
    const int subtile = at / subtile_bytes(bits);
    const int row = blockIdx.y * kTileN + at / width % kTileN;
    const int byte = (blockIdx.x * subtiles_per_k_tile(bits) + subtile) * width + at % width;
    const int place = looked_up_byte(staged.order.family, bits, row % kTileN, at % width);
    to[subtile * subtile_bytes(bits) + place] =
        row < staged.rows && byte < row_bytes
            ? staged.from.codes[std::int64_t{row} * row_bytes + byte]
            : std::byte{};
  }
}

/// A block owns one K-tile, and a thread one word at a time.
__global__ void __launch_bounds__(kThreads) pack_kernel(const __grid_constant__ Staged staged) {
  const Layout& layout = staged.layout;
  const int k_tile = blockIdx.x;
  const int n_tile = blockIdx.y;
  std::byte* out = staged.out + layout.n_tile_start(n_tile) + k_tile * layout.k_tile.bytes;
  copy_groups(staged, staged.from.scales, out, layout.k_tile.offsets_start, staged.scale_bytes);
  const int offset_bytes = layout.k_tile.codes_start - layout.k_tile.offsets_start;
  if (layout.k_tile.has_zero_points()) {
    pack_zero_points(staged, out + layout.k_tile.offsets_start, offset_bytes);
  } else {
    copy_groups(staged, staged.from.offsets, out + layout.k_tile.offsets_start, offset_bytes,
                size_of(layout.k_tile.offset_type));
  }

  auto* words = reinterpret_cast<std::uint32_t*>(out + layout.k_tile.codes_start);
  const int subtile_words = subtile_bytes(layout.k_tile.bits) / 4;
  const int bytes = min(layout.k_tile.bytes, layout.n_tile_bytes - k_tile * layout.k_tile.bytes);
  if (staged.order.is_looked_up()) {
    return pack_bytes(staged, out + layout.k_tile.codes_start, bytes - layout.k_tile.codes_start);
  }
  const int vector = words_per_vector(layout.k_tile.bits);
  for (int i = threadIdx.x; i < (bytes - layout.k_tile.codes_start) / 4; i += kThreads) {
    const int subtile = k_tile * subtiles_per_k_tile(layout.k_tile.bits) + i / subtile_words;
    const int lane = i / vector % kWarpSize;
    const int word = i % subtile_words / (vector * kWarpSize) * vector + i % vector;
    const std::uint32_t both = gather_half(staged, n_tile, subtile, lane, word, 0) |
                               gather_half(staged, n_tile, subtile, lane, word, 1) << 16;
    words[i] = staged.order.is_scattered ? scatter(both) : both;
  }
}

/// Returns the largest of this lane's share of a row's scales, and of its offsets over 2^bits.
__device__ float largest_magnitude(const Staged& staged, int row) {
  const Layout& layout = staged.layout;
  const KTileLayout& k_tile = layout.k_tile;
  const StoredMatrix& from = staged.from;
  const int sub_block = staged.super_block.sub_block;
  const bool is_scaled = k_tile.codes_start > 0;
  const bool has_offsets = k_tile.codes_start > k_tile.offsets_start && !k_tile.has_zero_points();
  const int count = sub_block != 0 ? layout.k / sub_block
                    : is_scaled    ? layout.k >> k_tile.group_shift
                                   : layout.k;
  float largest = 0;
  for (int i = lane_index(); i < count && row < staged.rows; i += kWarpSize) {
    const std::int64_t at = std::int64_t{row} * count + i;
    const auto [scale, offset] =
        sub_block != 0
            ? staged.super_block.load(from.scales, at)
            : ScaleAndOffset{
                  read_float(is_scaled ? from.scales : from.codes, staged.magnitude_type, at),
                  has_offsets ? read_float(from.offsets, k_tile.offset_type, at) : 0};
    largest = fmaxf(largest, fmaxf(fabsf(scale), ldexpf(fabsf(offset), -k_tile.bits)));
  }
  return largest;
}

/// A warp writes a row's exponent and its learned bias, and the first also the global scale.
__global__ void __launch_bounds__(kThreads) row_kernel(const __grid_constant__ Staged staged) {
  constexpr int kMin = -100;  // so that a row scale, and its inverse, are normal in float32
  constexpr int kMax = 120;
  const int row = (blockIdx.x * kThreads + threadIdx.x) / kWarpSize;
  const float largest = largest_magnitude(staged, row);
  const int exponent =
      static_cast<int>(__reduce_max_sync(ptx::kFullMask, bits_of(largest)) >> 23) - 126;
  if (lane_index() != 0) return;
  staged.row_exponents[row] = min(max(exponent, kMin), kMax);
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
  const CodecInfo& codec = spec.format.info();
  Staged staged{};
  staged.layout = layout;
  staged.order = CodeOrder::of(spec.format);
  staged.scale_bytes = static_cast<int>(spec.format.scale_bytes());
  staged.magnitude_type = codec.is_scaled() ? spec.format.scale_type : codec.code_type.value();
  staged.super_block = codec.super_block;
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
      pack_kernel<<<dim3(layout.k_tiles, ceil_div(staged.rows, kTileN)), kThreads>>>(staged);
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
