#pragma once

// The steps of loading that touch every weight or scale. They run on whichever device holds the
// tensors. Each is a function of (row, column) over its `extent`, and reads at any alignment.

#include <algorithm>
#include <array>
#include <atomic>
#include <bit>
#include <cfloat>
#include <cmath>
#include <cstdint>

#include "formats/codec.h"
#include "ops/scale_range.h"

namespace switchglu {

struct Extent {
  std::int64_t rows, columns;
};

/// `count` rows of a matrix: `first`, `first + step` and so on.
struct Rows {
  std::int64_t count, first = 0, step = 1;
};

/// Copies a matrix of elements, and so transposes, slices or permutes it. Strides are in bytes.
struct CopyStrided {
  Extent extent;
  int element_bytes;
  const std::byte* from;
  std::int64_t row_stride, column_stride;
  std::byte* to;
  std::int64_t to_row_stride = extent.columns * element_bytes;
  const std::int32_t* row_order = nullptr;  ///< the source of each row, or null for 0, 1, 2, ...

  /// Returns a copy of contiguous rows, in the widest elements that divide them.
  static CopyStrided of_rows(std::int64_t rows, std::int64_t row_bytes, const std::byte* from,
                             std::int64_t row_stride, std::byte* to, std::int64_t to_row_stride) {
    const int size = 1 << std::countr_zero(static_cast<std::uint64_t>(row_bytes | 64));
    return {{rows, row_bytes / size}, size, from, row_stride, size, to, to_row_stride};
  }

  SWITCHGLU_INLINE void operator()(std::int64_t row, std::int64_t column) const {
    const std::byte* source =
        from + (row_order == nullptr ? row : row_order[row]) * row_stride + column * column_stride;
    std::byte* target = to + row * to_row_stride + column * element_bytes;
    switch (element_bytes) {  // A constant size makes the copy one instruction.
      case 1: *target = *source; break;
      case 2: memcpy(target, source, 2); break;
      case 4: memcpy(target, source, 4); break;
      default: memcpy(target, source, element_bytes);
    }
  }
};

/// Integers of a few bits, as quantizers pack codes and zero points. Each *stream* of 32-bit words
/// holds one row or column of them.
struct PackedIntegers {
  enum class Packing : std::uint8_t {
    kBitStream,  ///< little-endian, without gaps
    kAwq,        ///< eight to a word, in the order 0, 2, 4, 6, 1, 3, 5, 7
    kLessOne,    ///< a bit stream of each value less one, as GPTQ version 1 stores zero points
    kBitPlanes,  ///< for each 32 values, a bit stream of their low 2 or 4 bits, and one of the rest
    kInt8,       ///< one signed byte each, less 2^(bits - 1)
  };

  const std::byte* data = nullptr;  ///< null where every value is 2^(bits - 1)
  int bits = 0;
  Packing packing = Packing::kBitStream;
  std::int64_t stream_stride = 0;
  std::int64_t word_stride = 4;  ///< for int8, from one value to the next

  static constexpr int awq_position(std::int64_t index) {
    return static_cast<int>(index % 2 * 4 + index % 8 / 2);
  }

  SWITCHGLU_INLINE int operator()(std::int64_t stream, std::int64_t index) const {
    const int middle = 1 << (bits - 1);
    if (data == nullptr) return middle;
    const std::byte* words = data + stream * stream_stride;
    switch (packing) {
      case Packing::kBitStream: break;
      case Packing::kAwq: return field(words, index / 8 * kWordBits + 4L * awq_position(index), 4);
      case Packing::kLessOne:
        if (kWordBits % bits != 0) return (field(words, index * bits, bits) + 1) % (2 * middle);
        // GPTQModel subtracts from whole words, so a zero point of 0 borrows from the next.
        return field(words, index * bits, bits, 0xFFFFFFFF / (2 * middle - 1));
      case Packing::kBitPlanes: {
        const int low = bits < 4 ? 2 : 4;
        const std::int64_t first = index / kWordBits * kWordBits * bits;
        const std::int64_t at = index % kWordBits;
        return field(words, first + at * low, low) |
               field(words, first + std::int64_t{kWordBits} * low + at * (bits - low), bits - low)
                   << low;
      }
      case Packing::kInt8: return middle + load_unaligned<std::int8_t>(words + index * word_stride);
    }
    return field(words, index * bits, bits);
  }

 private:
  /// Returns `count` bits from bit `first` on, after adding `addend` to the word that holds them.
  [[nodiscard]] SWITCHGLU_INLINE int field(const std::byte* words, std::int64_t first, int count,
                                           std::uint32_t addend = 0) const {
    const std::byte* word = words + (first >> 5) * word_stride;
    const auto shift = static_cast<int>(first & 31);
    std::uint32_t value = (load_unaligned<std::uint32_t>(word) + addend) >> shift;
    if (shift + count > kWordBits) {
      value |= load_unaligned<std::uint32_t>(word + word_stride) << (kWordBits - shift);
    }
    return static_cast<int>(value & ((1U << count) - 1));
  }
};

/// Writes each stream of `from` as one row's bit stream. A column is eight codes: `bits` bytes.
struct GatherCodes {
  Extent extent;
  PackedIntegers from;
  const std::int32_t* column_order;  ///< the source of each code, or null for 0, 1, 2, ...
  std::byte* to;

  SWITCHGLU_INLINE void operator()(std::int64_t row, std::int64_t column) const {
    std::uint64_t codes = 0;
    for (int i = 0; i < 8; ++i) {
      const std::int64_t at = 8 * column + i;
      codes |=
          static_cast<std::uint64_t>(from(row, column_order == nullptr ? at : column_order[at]))
          << i * from.bits;
    }
    std::byte* target = to + (row * extent.columns + column) * from.bits;
    for (int i = 0; i < from.bits; ++i) target[i] = static_cast<std::byte>(codes >> 8 * i);
  }
};

/// Turns AWQ's [K, N / 8] words into [N, K / 8], in tiles of 8 x 8 nibbles.
struct TransposeAwq {
  Extent extent;  ///< N / 8 by K / 8
  const std::byte* from;
  std::byte* to;
  Rows wanted;  ///< of the N, with a step of 1 or 2

  SWITCHGLU_INLINE void operator()(std::int64_t row, std::int64_t column) const {
    const std::int64_t end = wanted.count * wanted.step;
    const std::int64_t start = 8 * row - wanted.first;
    if (start <= -8 || start >= end) return;
    std::array<std::uint32_t, 8> words{};
    for (int i = 0; i < 8; ++i) {
      words[i] = load_unaligned<std::uint32_t>(from + 4 * ((column * 8 + i) * extent.rows + row));
    }
    // Swap the off-diagonal quarters, and then their quarters.
    std::uint32_t mask = 0x0000FFFF;
    for (int half = 4; half > 0; half /= 2, mask ^= mask << (4 * half)) {
      for (int i = 0; i < 8; ++i) {
        if ((i & half) != 0) continue;
        const std::uint32_t difference = (words[i] >> (4 * half) ^ words[i + half]) & mask;
        words[i] ^= difference << (4 * half);
        words[i + half] ^= difference;
      }
    }
    for (int i = 0; i < 8; ++i) {
      const std::int64_t at = start + i;
      if (at < 0 || at >= end || (at & (wanted.step - 1)) != 0) continue;
      memcpy(to + 4 * ((at >> (wanted.step - 1)) * extent.columns + column),
             &words[PackedIntegers::awq_position(i)], 4);
    }
  }
};

/// Writes a float for each (row, group) from scales that cover blocks of any shape.
struct ConvertScales {
  Extent extent = {};
  int group_size = 1;
  const std::byte* from = nullptr;  ///< null gives zeros
  DType from_type = DType::kFloat32;
  std::int64_t block_rows = 1, block_columns = 1;
  std::int64_t row_stride = 1, column_stride = 0;  ///< in elements, from block to block
  std::int64_t first_row = 0, row_step = 1;        ///< which of the source's rows are wanted
  bool inverts = false;
  /// With `bits`, each result is the offset -scale * zero_points(block, row), or as uint8 the zero
  /// point itself.
  PackedIntegers zero_points = {};
  std::byte* to = nullptr;
  DType to_type = DType::kFloat32;

  SWITCHGLU_INLINE void operator()(std::int64_t row, std::int64_t group) const {
    const std::int64_t source_row = first_row + row * row_step;
    const std::int64_t block =
        block_columns == group_size ? group : group * group_size / block_columns;
    if (to_type == DType::kUInt8) {
      to[row * extent.columns + group] = static_cast<std::byte>(zero_points(block, source_row));
      return;
    }
    const std::int64_t block_row = block_rows == 1 ? source_row : source_row / block_rows;
    float value = from == nullptr
                      ? 0
                      : read_float(from, from_type, block_row * row_stride + block * column_stride);
    if (inverts && std::isfinite(value)) value = 1 / value;  // An infinity must not pass as 0.
    if (zero_points.bits != 0) value *= -static_cast<float>(zero_points(block, source_row));
    write_float(to, to_type, row * extent.columns + group, value);
  }
};

/// Raises a non-negative value that many threads share.
SWITCHGLU_INLINE void atomic_max(float& shared, float value) {
#ifdef __CUDA_ARCH__
  if (value > shared) atomicMax(reinterpret_cast<unsigned*>(&shared), bits_of(value));
#else
  const std::atomic_ref atomic(shared);
  float seen = atomic.load(std::memory_order_relaxed);
  while (value > seen && !atomic.compare_exchange_weak(seen, value)) {
  }
#endif
}

/// Sets `*found` to 1 if any of `count` elements has all of `mask`'s bits, as a NaN or infinity
/// does.
struct FindBits {
  const std::byte* data;
  std::int64_t count;
  int element_bytes;
  std::uint32_t mask;
  float* found;
  std::int64_t column_elements;
  Extent extent = {1, ceil_div(count, column_elements)};

  SWITCHGLU_INLINE void operator()(std::int64_t /*row*/, std::int64_t column) const {
    visit_type(
        TypeList<std::uint8_t, std::uint16_t, std::uint32_t>{}, element_bytes / 2,
        [&]<class Word>(Word) {
          const auto bits = static_cast<Word>(mask);
          const std::int64_t end = std::min((column + 1) * column_elements, count);
          Word hit = 0;
          for (std::int64_t i = column * column_elements; i < end; ++i) {
            hit |= static_cast<Word>(
                static_cast<Word>(load_unaligned<Word>(data + i * sizeof(Word)) & bits) == bits);
          }
          if (hit != 0) atomic_max(*found, 1);
        });
  }
};

/// Widens a range to include each row's scales.
struct MeasureScales {
  /// The error bound counts every magnitude as at least 2^-96, so a kernel may lose such a group.
  static constexpr float kNegligible = 0x1p-120F;

  Extent extent;  ///< of one column
  std::int64_t groups;
  Format format;
  SuperBlock super_block;
  StoredMatrix matrix;
  float offset_factor;  ///< 2^-bits, or 0 without floating-point offsets
  float divided;        ///< the least magnitude for which prefill divides a row
  ScaleRange* range;

  SWITCHGLU_INLINE void operator()(std::int64_t row, std::int64_t /*column*/) const {
    visit_scale_type(
        TypeList<BFloat16, Float16, E4M3, E8M0, float>{}, format.scale_type, [&]<class T>(T) {
          float largest = 0;
          float least = FLT_MAX;
          for (std::int64_t i = row * groups; i < (row + 1) * groups; ++i) {
            const auto [scale, offset] = load<T>(i);
            const float magnitude = std::max(fabsf(scale), fabsf(offset) * offset_factor);
            largest = std::max(largest, magnitude);
            least = std::min(least, magnitude < kNegligible ? FLT_MAX : magnitude);
          }
          atomic_max(range->largest, largest);
          atomic_max(range->spread, largest / least);
          if (largest >= divided) atomic_max(range->divided_spread, largest / least);
        });
  }

 private:
  template <class T>
  [[nodiscard]] SWITCHGLU_INLINE ScaleAndOffset load(std::int64_t group) const {
    if (super_block.sub_block != 0) return super_block.load(matrix.scales, group);
    return {to_float(load_unaligned<T>(matrix.scales + group * sizeof(T))),
            offset_factor == 0 ? 0 : read_float(matrix.offsets, format.offset_type, group)};
  }
};

}  // namespace switchglu
