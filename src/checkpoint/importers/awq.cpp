// AWQ's gemm layout, with N rows, K columns, 4 bits and G groups:
//
//     qweight  [K, N / 8]   a word has eight rows' codes, in the order 0, 2, 4, 6, 1, 3, 5, 7
//     qzeros   [G, N / 8]   likewise
//     scales   [G, N]

#include <algorithm>
#include <array>
#include <cstring>

#include "checkpoint/importers/importers.h"
#include "checkpoint/importers/zero_points.h"

namespace switchglu::importers {
namespace {

constexpr int kSide = 8;  // codes in a word
using Square = std::array<std::uint32_t, kSide>;

constexpr int place_of(std::int64_t row) { return static_cast<int>(row % 2 * 4 + row % kSide / 2); }

/// Of nibbles: swaps the off-diagonal quarters, and then theirs.
void transpose(Square& words) {
  std::uint32_t mask = 0x0000FFFF;
  for (int half = kSide / 2; half > 0; half /= 2, mask ^= mask << (4 * half)) {
    for (int i = 0; i < kSide; ++i) {
      if ((i & half) != 0) continue;
      const std::uint32_t difference = (words[i] >> (4 * half) ^ words[i + half]) & mask;
      words[i] ^= difference << (4 * half);
      words[i + half] ^= difference;
    }
  }
}

/// `from` is [8 * length, octets] and `to` is [8 * octets, length], in words.
void to_rows(const std::byte* from, std::int64_t octets, std::int64_t length, std::byte* to) {
  constexpr std::int64_t kBand = 16;  // words of a cache line
  for (std::int64_t band = 0; band < length; band += kBand) {
    for (std::int64_t octet = 0; octet < octets; ++octet) {
      for (std::int64_t word = band; word < std::min(band + kBand, length); ++word) {
        Square square;
        for (int i = 0; i < kSide; ++i) {
          std::memcpy(&square[i], from + 4 * ((word * kSide + i) * octets + octet), 4);
        }
        transpose(square);
        for (int i = 0; i < kSide; ++i) {
          std::memcpy(to + 4 * ((octet * kSide + i) * length + word), &square[place_of(i)], 4);
        }
      }
    }
  }
}

}  // namespace

Module from_awq(const Source& source) {
  source.allow_only("an AWQ", {"qweight", "qzeros", "scales"});
  const Part words = require(source.find("qweight"), kWords, 2);
  const Part zeros = require(source.find("qzeros"), kWords, 2);
  const Part scales = require(source.find("scales"), kFloats, 2);
  const std::int64_t octets = words->shape[1];
  const std::int64_t length = words->shape[0] / kSide;
  check_shape(zeros, {scales->shape[0], octets}, words);

  const auto convert = [=](std::int64_t /*index*/, std::byte* to) {
    to_rows(bytes_of(words), octets, length, to);
  };
  const ZeroPoints matrix{
      .codes = {words.name, TensorView{nullptr, DType::kUInt32, {kSide * octets, length}}, convert},
      .columns = words->shape[0],
      .scales = scales,
      .is_transposed = true,
      .is_symmetric = false};
  return matrix.import(source, [=](std::int64_t row, std::int64_t block) {
    return read_code(bytes_of(zeros) + 4 * (block * octets + row / kSide), 4, place_of(row));
  });
}

}  // namespace switchglu::importers
