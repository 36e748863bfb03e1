// GPTQ, with N rows, K columns, b bits and G groups:
//
//     qweight  [K * b / 32, N]   a column of words is a row's bit stream
//     qzeros   [G, N * b / 32]   bit streams
//     scales   [G, N]
//     g_idx    [K]               each column's group

#include "checkpoint/importers/importers.h"
#include "checkpoint/importers/zero_points.h"
#include "core/arithmetic.h"
#include "core/refuse.h"
#include "formats/stored.h"

namespace switchglu::importers {
namespace {

/// Version 1 stores each zero point less one. GPTQModel subtracts from whole words where they hold
/// whole fields, so that a zero point of 0 borrows from the next.
std::uint32_t restored_zero(const std::byte* stream, int bits, std::int64_t row) {
  const std::uint32_t mask = (1U << bits) - 1;
  if (kWordBits % bits != 0) return (read_code(stream, bits, row) + 1) & mask;
  const std::int64_t bit = row * bits;
  const std::uint32_t word = read_code(stream, kWordBits, bit / kWordBits) + 0xFFFFFFFF / mask;
  return word >> (bit % kWordBits) & mask;
}

}  // namespace

Module from_gptq(const Source& source) {
  source.allow_only("a GPTQ", {"qweight", "qzeros", "scales", "g_idx"});
  const Part words = require(source.find("qweight"), kWords, 2);
  const Part zeros = require(source.find("qzeros"), kWords, 2);
  const Part scales = require(source.find("scales"), kFloats, 2);
  const std::int64_t rows = words->shape[1];
  const std::int64_t width = zeros->shape[1] * kWordBits / rows;
  if ((width < 2 || width > 4) && width != 8) {
    refuse("{} has shape {}, which for {} rows means {} bits: expected 2, 3, 4 or 8", zeros.name,
           to_string(zeros->shape), rows, width);
  }
  const auto bits = static_cast<int>(width);
  check_shape(zeros, {scales->shape[0], ceil_div(rows * bits, kWordBits)}, scales);

  const bool is_symmetric = source.scheme.is_symmetric;
  ZeroPoints matrix{
      .codes = {words.name, TensorView{nullptr, DType::kUInt32, {rows, words->shape[0]}}},
      .columns = words->shape[0] * kWordBits / bits,
      .scales = scales,
      .is_transposed = true,
      .is_symmetric = is_symmetric};
  matrix.codes.convert = [=](std::int64_t /*index*/, std::byte* to) {
    Strided{bytes_of(words), 4, 1, rows}.copy(rows, words->shape[0], to);
  };

  const bool is_first = source.scheme.packing == Scheme::Packing::kGptqV1;
  Module module = matrix.import(source, [=](std::int64_t row, std::int64_t block) {
    const std::byte* stream = bytes_of(zeros) + 4 * block * zeros->shape[1];
    const std::uint32_t zero =
        is_first ? restored_zero(stream, bits, row) : read_code(stream, bits, row);
    if (const std::uint32_t middle = 1U << (bits - 1); is_symmetric && zero != middle) {
      refuse("{} holds the zero point {}, but sym means {}: check sym and checkpoint_format",
             zeros.name, zero, middle);
    }
    return zero;
  });
  sort_columns(module, source.find("g_idx"), matrix.block(source));
  return module;
}

}  // namespace switchglu::importers
