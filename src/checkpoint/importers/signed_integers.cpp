// compressed-tensors' signed integers, with N rows, K columns, b bits and G groups. ModelOpt's
// W8A16 is the same int8. What is packed is stored plus 2^(b - 1).
//
//     weight_packed      [N, K * b / 32]   MLX's bit streams, or else
//     weight             [N, K]            int8
//     weight_scale       [N, G]            for int8, also [N] or one for all
//     weight_zero_point  [N * b / 32, G]   a column of words is a bit stream, or else
//                        like the scales   int8; absent if symmetric
//     weight_g_idx       [K]               each column's group
//     weight_shape       N and K

#include <algorithm>

#include "checkpoint/importers/importers.h"
#include "checkpoint/importers/zero_points.h"
#include "core/arithmetic.h"
#include "core/refuse.h"
#include "formats/stored.h"

namespace switchglu::importers {
namespace {

std::int64_t read_columns(const Part& shape, const Part& words) {
  check_shape(shape, {2}, words);
  const std::int64_t columns = shape->dtype == DType::kInt64
                                   ? load_unaligned<std::int64_t>(bytes_of(shape) + 8)
                                   : load_unaligned<std::int32_t>(bytes_of(shape) + 4);
  const std::int64_t row_bits = words->shape[1] * kWordBits;
  if (columns < 1 || row_bits % columns != 0 || row_bits / columns > 8) {
    refuse(
        "{} gives {} columns, but {} has rows of {} bits: expected up to 8 for each, and no gaps",
        shape.name, columns, words.name, row_bits);
  }
  return columns;
}

/// `codes` are bit streams of unsigned codes.
Module from_codes(const Source& source, const Part& codes, std::int64_t columns) {
  const std::int64_t rows = codes->shape[0];
  const auto bits = static_cast<int>(codes->shape[1] * kWordBits / columns);
  Part scales = source.find("weight_scale");
  const Part zeros = source.find("weight_zero_point");
  if (!zeros && source.scheme.needs_zero_points) refuse("{} is missing", zeros.name);
  const bool is_packed = zeros && zeros->dtype != DType::kInt8;
  if (scales && !is_packed) check_shape(zeros, scales->shape, scales);
  if (scales && scales->shape.rank() < 2) {
    scales.tensor = TensorView{scales->data, scales->dtype, {scales->shape.elements(), 1}};
  }
  const ZeroPoints matrix{.codes = codes,
                          .columns = columns,
                          .scales = require(scales, kFloats, 2),
                          .is_transposed = false,
                          .is_symmetric = !is_packed && is_filled_with(zeros, 0)};
  const std::int64_t blocks = scales->shape[1];
  if (is_packed) {
    check_shape(require(zeros, kWords, 2), {ceil_div(rows * bits, kWordBits), blocks}, codes);
  }

  const std::int64_t row_step = scales->shape.elements() == 1 ? 0 : blocks;
  Module module = matrix.import(source, [=](std::int64_t row, std::int64_t block) {
    const int middle = 1 << (bits - 1);
    if (!zeros) return middle;
    if (!is_packed) {
      return middle + load_unaligned<std::int8_t>(bytes_of(zeros) + row * row_step + block);
    }
    const auto word_at = [&](std::int64_t bit) -> std::uint64_t {
      return read_code(bytes_of(zeros), kWordBits, bit / kWordBits * blocks + block);
    };
    const std::int64_t first = row * bits;
    const std::uint64_t both = word_at(first) | word_at(first + bits - 1) << kWordBits;
    return static_cast<int>(both >> (first % kWordBits) & (2 * middle - 1));
  });
  // A module that was prepared for act-order, and not reordered, has -1 for every column.
  if (const Part g_idx = source.find("weight_g_idx"); !is_filled_with(g_idx, 0xFF)) {
    sort_columns(module, g_idx, matrix.block(source));
  }
  return module;
}

}  // namespace

Module from_pack_quantized(const Source& source) {
  source.allow_only("a pack-quantized", {"weight_packed", "weight_scale", "weight_zero_point",
                                         "weight_g_idx", "weight_shape"});
  const Part words = require(source.find("weight_packed"), kWords, 2);
  const Part shape = require(source.find("weight_shape"), {DType::kInt64, DType::kInt32}, 1);
  return from_codes(source, words, read_columns(shape, words));
}

Module from_int8(const Source& source) {
  source.allow_only("an int8", {"weight", "weight_scale", "weight_zero_point", "weight_g_idx"});
  const Part bytes = require(source.find("weight"), {DType::kInt8}, 2);
  Part codes = as_words(bytes);
  codes.convert = [bytes](std::int64_t /*index*/, std::byte* to) {
    std::transform(bytes_of(bytes), bytes_of(bytes) + bytes->bytes(), to,
                   [](std::byte code) { return code ^ std::byte{0x80}; });
  };
  return from_codes(source, codes, bytes->shape[1]);
}

}  // namespace switchglu::importers
