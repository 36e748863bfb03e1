// GPTQ, with N rows, K columns, b bits and G groups:
//
//     qweight  [K * b / 32, N]   a column of words is a row's bit stream
//     qzeros   [G, N * b / 32]   bit streams
//     scales   [G, N]
//     g_idx    [K]               each column's group
//
// GPTQModel's `gptq_p` cuts codes of 3, 5 or 6 bits into a low and a high bit plane instead. Every
// 32 codes are b words: the bit stream of their low 2 or 4 bits, and then that of the rest.

#include <array>
#include <bit>
#include <cstring>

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

std::uint32_t read_planar_code(const std::byte* stream, int bits, std::int64_t index) {
  const auto low_bits = static_cast<int>(std::bit_floor(static_cast<unsigned>(bits)));
  const std::byte* low = stream + index / kWordBits * 4 * bits;
  const std::int64_t place = index % kWordBits;
  return read_code(low, low_bits, place) | read_code(low + 4L * low_bits, bits - low_bits, place)
                                               << low_bits;
}

/// Turns bit planes into one bit stream, in place.
void merge_planes(std::byte* codes, int bits, std::int64_t words) {
  for (std::byte* run = codes; run < codes + 4 * words; run += 4L * bits) {
    std::array<std::uint64_t, kWordBits / 8> octets{};  // Eight codes are `bits` whole bytes.
    for (int i = 0; i < kWordBits; ++i) {
      octets[i / 8] |= std::uint64_t{read_planar_code(run, bits, i)} << i % 8 * bits;
    }
    for (std::int64_t i = 0; i < std::ssize(octets); ++i)
      std::memcpy(run + i * bits, &octets[i], bits);
  }
}

/// The number of bits, which the zero points' shape gives.
int solve_bits(const Part& zeros, std::int64_t rows, const Scheme& scheme) {
  const std::int64_t bits = zeros->shape[1] * kWordBits / rows;
  const bool has_wide = scheme.has_wide_streams || scheme.packing == Scheme::Packing::kGptqPlanar;
  if (bits != 8 && (bits < 2 || bits > (has_wide ? 6 : 4))) {
    refuse("{} has shape {}, which for {} rows means {} bits: expected 2, 3, 4{} or 8", zeros.name,
           to_string(zeros->shape), rows, bits, has_wide ? ", 5, 6" : "");
  }
  return static_cast<int>(bits);
}

}  // namespace

Module from_gptq(const Source& source) {
  source.allow_only("a GPTQ", {"qweight", "qzeros", "scales", "g_idx"});
  const Part words = require(source.find("qweight"), kWords, 2);
  const Part zeros = require(source.find("qzeros"), kWords, 2);
  const Part scales = require(source.find("scales"), kFloats, 2);
  const std::int64_t rows = words->shape[1];
  const int bits = solve_bits(zeros, rows, source.scheme);
  check_shape(zeros, {scales->shape[0], ceil_div(rows * bits, kWordBits)}, scales);
  const bool is_planar =
      source.scheme.packing == Scheme::Packing::kGptqPlanar && kWordBits % bits != 0;
  if (is_planar && (rows % kWordBits != 0 || words->shape[0] % bits != 0)) {
    refuse("{} has shape {}: expected whole runs of 32 codes", words.name, to_string(words->shape));
  }

  const bool is_symmetric = source.scheme.is_symmetric;
  ZeroPoints matrix{
      .codes = {words.name, TensorView{nullptr, DType::kUInt32, {rows, words->shape[0]}}},
      .columns = words->shape[0] * kWordBits / bits,
      .scales = scales,
      .is_transposed = true,
      .is_symmetric = is_symmetric};
  matrix.codes.convert = [=](std::int64_t /*index*/, std::byte* to) {
    Strided{bytes_of(words), 4, 1, rows}.copy(rows, words->shape[0], to);
    if (is_planar) merge_planes(to, bits, words->shape.elements());
  };

  const bool is_first = source.scheme.packing == Scheme::Packing::kGptqV1;
  Module module = matrix.import(source, [=](std::int64_t row, std::int64_t block) {
    const std::byte* stream = bytes_of(zeros) + 4 * block * zeros->shape[1];
    const auto read = is_planar ? read_planar_code : read_code;
    const std::uint32_t zero = (is_first ? restored_zero : read)(stream, bits, row);
    if (const std::uint32_t middle = (1U << bits) / 2; is_symmetric && zero != middle) {
      refuse("{} holds the zero point {}, but sym means {}: check sym and checkpoint_format",
             zeros.name, zero, middle);
    }
    return zero;
  });
  sort_columns(module, source.find("g_idx"), matrix.block(source));
  return module;
}

}  // namespace switchglu::importers
