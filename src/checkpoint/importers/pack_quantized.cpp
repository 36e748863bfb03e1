// compressed-tensors' pack-quantized, with N rows, K columns, b bits and G groups. Signed codes and
// zero points are stored plus 2^(b - 1).
//
//     weight_packed      [N, K * b / 32]   MLX's bit streams
//     weight_scale       [N, G]
//     weight_zero_point  [N * b / 32, G]   a column of words is a bit stream; absent if symmetric
//     weight_g_idx       [K]               each column's group
//     weight_shape       N and K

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

}  // namespace

Module from_pack_quantized(const Source& source) {
  source.allow_only("a pack-quantized", {"weight_packed", "weight_scale", "weight_zero_point",
                                         "weight_g_idx", "weight_shape"});
  const Part words = require(source.find("weight_packed"), kWords, 2);
  const Part shape = require(source.find("weight_shape"), {DType::kInt64, DType::kInt32}, 1);
  const Part zeros = source.find("weight_zero_point");
  if (!zeros && source.scheme.needs_zero_points) refuse("{} is missing", zeros.name);
  const ZeroPoints matrix{.codes = words,
                          .columns = read_columns(shape, words),
                          .scales = require(source.find("weight_scale"), kFloats, 2),
                          .is_transposed = false,
                          .is_symmetric = !zeros};
  const auto bits = static_cast<int>(words->shape[1] * kWordBits / matrix.columns);
  const std::int64_t blocks = matrix.scales->shape[1];
  if (zeros) {
    check_shape(require(zeros, kWords, 2), {ceil_div(words->shape[0] * bits, kWordBits), blocks},
                words);
  }

  Module module = matrix.import(source, [=](std::int64_t row, std::int64_t block) {
    const std::uint32_t middle = 1U << (bits - 1);
    if (!zeros) return middle;
    const auto word_at = [&](std::int64_t bit) -> std::uint64_t {
      return read_code(bytes_of(zeros), kWordBits, bit / kWordBits * blocks + block);
    };
    const std::int64_t first = row * bits;
    const std::uint64_t both = word_at(first) | word_at(first + bits - 1) << kWordBits;
    return static_cast<std::uint32_t>(both >> (first % kWordBits)) & (2 * middle - 1);
  });
  sort_columns(module, source.find("weight_g_idx"), matrix.block(source));
  return module;
}

}  // namespace switchglu::importers
