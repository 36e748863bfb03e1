// From layout.h's layout back to MLX's. A thread writes one byte at a time.

#include <algorithm>

#include "cuda/pack.h"
#include "cuda/runtime.h"

namespace switchglu::cuda {
namespace {

constexpr int kThreads = 256;

/// One expert's packed matrix.
struct Packed {
  Layout layout;
  const std::byte* strips;
  bool is_scattered;

  __device__ const std::byte* slab_of(int row, int column) const {
    return strips + layout.strip_at(0, row / kStripRows) +
           column / slab_columns(layout.slab.bits) * layout.slab.bytes;
  }

  /// Bit `bit` of a weight's code.
  __device__ unsigned code_bit(int row, int column, int bit) const {
    const int bits = layout.slab.bits;
    const int lane = row % kStripRows / 2 * 4 + column % 8 / 2;
    const int couple = column % kTileColumns / 8 * 2 + row % 2;
    const int position = couple * bits + bit;  // in the left or the right bit stream
    const int word = position / 16;
    const int place = is_scattered ? scattered_place(couple % 4, bit) : position % 16;

    const int vector = words_per_vector(bits);
    const int tile = column / kTileColumns % tiles_per_slab(bits);
    const auto* words = reinterpret_cast<const std::uint32_t*>(
        slab_of(row, column) + layout.slab.tiles_at + tile * tile_bytes(bits));
    const std::uint32_t both = words[(word / vector * kWarpSize + lane) * vector + word % vector];
    return both >> (place + 16 * (column % 2)) % 32 & 1;
  }
};

struct CodeByte {
  __device__ std::byte operator()(const Packed& packed, int row, int at) const {
    const int bits = packed.layout.slab.bits;
    unsigned byte = 0;
    for (int i = 0; i < 8; ++i)
      byte |= packed.code_bit(row, (8 * at + i) / bits, (8 * at + i) % bits) << i;
    return static_cast<std::byte>(byte);
  }
};

/// A byte of the scales or offsets that start at `start` in each slab.
struct GroupByte {
  int start;
  int element_bytes;

  __device__ std::byte operator()(const Packed& packed, int row, int at) const {
    const Slab& slab = packed.layout.slab;
    const int column = at / element_bytes << slab.group_shift;
    const int group = column % slab_columns(slab.bits) >> slab.group_shift;
    return packed.slab_of(row,
                          column)[start + (group * kStripRows + row % kStripRows) * element_bytes +
                                  at % element_bytes];
  }
};

/// A block owns a row.
template <class ByteOf>
__global__ void __launch_bounds__(kThreads)
    unpack_kernel(const __grid_constant__ Packed packed, ByteOf byte_of, int row_bytes,
                  std::byte* out) {
  for (int at = threadIdx.x; at < row_bytes; at += kThreads) {
    out[std::int64_t{blockIdx.x} * row_bytes + at] = byte_of(packed, blockIdx.x, at);
  }
}

}  // namespace

HostMatrix unpack(const MatrixSpec& spec, int expert, const Matrix& matrix) {
  const Layout layout(spec);
  const Packed packed{layout, matrix.strips + layout.strip_at(expert, 0),
                      is_scattered(spec.format)};
  const std::shared_ptr<void> staging = device_memory(spec.rows * spec.row_bytes());

  HostMatrix stored;
  const auto restore = [&](const StoredPart& part, const auto& byte_of) {
    std::byte* to = stored.allocate(part.member, spec.rows * part.row_bytes);
    if (part.row_bytes == 0) return;
    unpack_kernel<<<layout.rows, kThreads>>>(packed, byte_of, static_cast<int>(part.row_bytes),
                                             static_cast<std::byte*>(staging.get()));
    check(cudaGetLastError(), "launching the unpacking");
    download(to, staging.get(), spec.rows * part.row_bytes);
  };
  const auto [codes, scales, offsets] = parts_of(spec);
  restore(codes, CodeByte{});
  restore(scales, GroupByte{0, static_cast<int>(spec.format.scale_bytes())});
  restore(offsets, GroupByte{layout.slab.offsets_at, static_cast<int>(spec.format.offset_bytes())});

  if (matrix.global_scales != nullptr) {
    download(&stored.global_scale, matrix.global_scales + expert, sizeof(float));
  }
  if (matrix.biases != nullptr) {
    download(stored.allocate(&StoredMatrix::bias, spec.rows * 4),
             matrix.biases + std::int64_t{expert} * layout.padded_rows(), spec.rows * 4);
  }
  return stored;
}

}  // namespace switchglu::cuda
