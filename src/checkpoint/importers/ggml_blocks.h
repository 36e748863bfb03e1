#pragma once

// A *reader* knows the block of one of ggml's types, and writes its parts in the unpacked layout:
// `codes`, `scales`, and any `offsets`. d and m are float16.

#include <array>
#include <bit>
#include <cstdint>
#include <cstring>

#include "formats/codec_list.h"

namespace switchglu::ggml {

using Byte = std::uint8_t;

/// Small integers, a byte each, in the order of their columns.
template <int kCount>
struct Fields : std::array<Byte, kCount> {
  /// ggml spreads them over runs of `kRun` bytes: a run's lowest `kBits` are its first `kRun`
  /// integers, and so on. This adds those bits, from bit `shift` up.
  template <int kBits, int kRun>
  Fields& add(const Byte* __restrict from, int shift = 0) {
    constexpr int kFields = 8 / kBits;
    Byte* __restrict to = this->data();
    for (int first = 0; first < kCount; first += kFields * kRun, from += kRun) {
      for (int field = 0; field < kFields; ++field, to += kRun) {
        for (int i = 0; i < kRun; ++i)
          to[i] |= (from[i] >> field * kBits & ((1 << kBits) - 1)) << shift;
      }
    }
    return *this;
  }

  Fields& subtract(int bias) {
    for (Byte& value : *this) value -= bias;
    return *this;
  }

  /// Writes them as a bit stream, eight at a time, by merging neighbours three times over.
  template <int kBits>
  void write(Byte* to) const {
    for (int first = 0; first < kCount; first += 8, to += kBits) {
      auto eight = load_unaligned<std::uint64_t>(this->data() + first);
      eight = (eight & 0x00FF00FF00FF00FF) | (eight & 0xFF00FF00FF00FF00) >> (8 - kBits);
      eight = (eight & 0x0000FFFF0000FFFF) | (eight & 0xFFFF0000FFFF0000) >> (16 - 2 * kBits);
      eight = (eight & 0x00000000FFFFFFFF) | (eight & 0xFFFFFFFF00000000) >> (32 - 4 * kBits);
      std::memcpy(to, &eight, kBits);
    }
  }
};

/// [d][any m][any fifth bits][codes]. Without m, the middle code is zero.
template <int kBits, bool kHasMinimum>
struct PlainReader {
  static Format format() {
    const Format affine = make_format("affine", kBits, 32, DType::kFloat16);
    return kHasMinimum ? affine : with_zero_points(affine, true).value_or(affine);
  }
  static void codes(const Byte* block, Byte* to) {
    const Byte* from = block + (kHasMinimum ? 4 : 2);
    if constexpr (kBits == 8) {
      for (int i = 0; i < 32; ++i) to[i] = from[i] ^ 0x80;
    } else if constexpr (kBits == 5) {
      Fields<32>{}.add<1, 1>(from, 4).add<4, 16>(from + 4).write<5>(to);
    } else {
      Fields<32>{}.add<4, 16>(from).write<4>(to);
    }
  }
  static void scales(const Byte* block, Byte* to) { std::memcpy(to, block, 2); }
  static void offsets(const Byte* block, Byte* to) {
    if constexpr (kHasMinimum) {
      std::memcpy(to, block + 2, 2);
    } else if constexpr (kBits == 4) {
      *to = kSymmetricZeroPoint;
    } else {
      write_float(to, DType::kFloat16, 0,
                  -to_float(load_unaligned<Float16>(block)) * (1 << (kBits - 1)));
    }
  }
};

template <class Codec>
struct CodecReader {
  static Format format() { return make_format(Codec::kMode, 0, 0, DType::kFloat16); }
};

/// [a scale of `kScaleBytes`][codes]
template <class Codec, int kScaleBytes>
struct TableReader : CodecReader<Codec> {
  static void codes(const Byte* block, Byte* to) {
    Fields<32>{}.add<4, 16>(block + kScaleBytes).write<4>(to);
  }
  static void scales(const Byte* block, Byte* to) { std::memcpy(to, block, kScaleBytes); }
};

/// Writes the headers of the two super-blocks that a block of 256 weights becomes.
template <class Codec>
class Headers {
  static constexpr SuperBlock kBlock = Codec::kSuperBlock;

 public:
  /// Both get the d and any dmin at `halves`.
  Headers(const Byte* halves, Byte* to) : to_(to) {
    std::memset(to, 0, kBlock.header_bytes());
    std::memcpy(to, halves, kBlock.has_minimums ? 4 : 2);
    std::memcpy(to + kBlock.header_bytes(), to, kBlock.header_bytes());
  }

  /// Each gets half of the `bytes`, from its bit `at` on.
  Headers& split(int at, const Byte* from, std::size_t bytes) {
    std::memcpy(to_ + at / 8, from, bytes / 2);
    std::memcpy(to_ + kBlock.header_bytes() + at / 8, from + bytes / 2, bytes / 2);
    return *this;
  }

  /// Each gets half of the sub-blocks' integers.
  template <int kCount>
  Headers& split(int at, const Fields<kCount>& integers) {
    std::array<Byte, kCount * kBlock.scale_bits / 8> stream;
    integers.template write<kBlock.scale_bits>(stream.data());
    return split(at, stream.data(), stream.size());
  }

 private:
  Byte* to_;
};

/// [a nibble of s and one of m for each sub-block][codes][d][dmin]
struct Q2KReader : CodecReader<Q2K> {
  static void codes(const Byte* block, Byte* to) {
    Fields<256>{}.add<2, 32>(block + 16).write<2>(to);
  }
  static void scales(const Byte* block, Byte* to) {
    Fields<16> s{};
    Fields<16> m{};
    for (int i = 0; i < 16; ++i) {
      s[i] = block[i] & 15;
      m[i] = block[i] >> 4;
    }
    Headers<Q2K>(block + 80, to).split(32, s).split(64, m);
  }
};

/// [the codes' high bits][their low bits][the low 4 bits of each s + 32][its high 2 bits][d]
struct Q3KReader : CodecReader<Q3K> {
  static void codes(const Byte* block, Byte* to) {
    Fields<256>{}.add<1, 32>(block, 2).add<2, 32>(block + 32).write<3>(to);
  }
  static void scales(const Byte* block, Byte* to) {
    Headers<Q3K>(block + 108, to)
        .split(32, Fields<16>{}.add<4, 8>(block + 96).add<2, 4>(block + 104, 4).subtract(32));
  }
};

/// [d][dmin][eight s and eight m of 6 bits][any fifth bits][codes]
template <class Codec>
struct Q4KReader : CodecReader<Codec> {
  static void codes(const Byte* block, Byte* to) {
    if constexpr (Codec::Code::kBits == 5) {
      Fields<256>{}.add<1, 32>(block + 16, 4).add<4, 32>(block + 48).write<5>(to);
    } else {
      Fields<256>{}.add<4, 32>(block + 16).write<4>(to);
    }
  }
  /// The first four s and m have a byte each, whose top bits are those of the last four.
  static void scales(const Byte* block, Byte* to) {
    const auto integers = [&](const Byte* bytes, int shift) {
      Fields<8> all{};
      for (int i = 0; i < 4; ++i) {
        all[i] = bytes[i] & 63;
        all[4 + i] = (block[12 + i] >> shift & 15) | bytes[i] >> 6 << 4;
      }
      return all;
    };
    Headers<Codec>(block, to).split(32, integers(block + 4, 0)).split(64, integers(block + 8, 4));
  }
};

/// [the codes' low 4 bits][their high 2 bits][each s][d]
struct Q6KReader : CodecReader<Q6K> {
  static void codes(const Byte* block, Byte* to) {
    Fields<256>{}.add<4, 64>(block).add<2, 32>(block + 128, 4).write<6>(to);
  }
  static void scales(const Byte* block, Byte* to) {
    Headers<Q6K>(block + 208, to).split(32, block + 192, 16);
  }
};

/// [d][the high 2 bits of each s + 32][its low 4 bits][codes]
struct Iq4XsReader : CodecReader<Iq4Xs> {
  static void codes(const Byte* block, Byte* to) {
    Fields<256>{}.add<4, 16>(block + 8).write<4>(to);
  }
  static void scales(const Byte* block, Byte* to) {
    Headers<Iq4Xs>(block, to).split(
        32, Fields<8>{}.add<2, 1>(block + 2, 4).add<4, 1>(block + 4).subtract(32));
  }
};

/// Writes a run of formats/grid.h, given its indices' bytes and `signs(vector)`, and returns its
/// end.
template <class Codec, class Signs>
Byte* write_run(const Byte* indices, const Signs& signs, Byte* to) {
  std::uint32_t word = 0;
  for (int vector = 0; vector < 4; ++vector) {
    std::uint32_t bits = signs(vector);
    bits = (bits | bits << 12) & 0x000F000F;
    bits = (bits | bits << 6) & 0x03030303;
    word |= ((bits | bits << 3) & 0x11111111) << vector;
  }
  constexpr int kIndices = Codec::Code::kRunIndices;
  std::memcpy(to, indices, kIndices);
  std::memcpy(to + kIndices, &word, sizeof word);
  return to + kIndices + sizeof word;
}

/// Where a vector stores only seven signs, the eighth makes the number of negative weights even.
inline std::uint32_t with_eighth_sign(std::uint32_t seven) {
  return seven | (std::popcount(seven) & 1U) << 7;
}

/// Each run has a word of 7 signs for each vector, and s in the top 4 bits. The runs' indices lie
/// 8 bytes apart after d, and those words `kWordStep` apart from `kWordsAt` on.
template <class Codec, int kWordsAt, std::ptrdiff_t kWordStep>
struct XxsReader : CodecReader<Codec> {
  static void codes(const Byte* block, Byte* to) {
    for (int run = 0; run < 8; ++run) {
      const auto signs = [&](int vector) {
        return with_eighth_sign(read_code(word_of(block, run), 7, vector));
      };
      to = write_run<Codec>(block + 2 + run * 8L, signs, to);
    }
  }
  static void scales(const Byte* block, Byte* to) {
    Fields<8> s{};
    for (int run = 0; run < 8; ++run) s[run] = read_code(word_of(block, run), 4, 7);
    Headers<Codec>(block, to).split(16, s);
  }

 private:
  static const std::byte* word_of(const Byte* block, int run) {
    return reinterpret_cast<const std::byte*>(block + kWordsAt + run * kWordStep);
  }
};

/// [d][9 bits of an index and 7 signs, for each vector][a nibble of each s]
struct Iq2XsReader : CodecReader<Iq2Xs> {
  static void codes(const Byte* block, Byte* to) {
    for (const Byte* run = block + 2; run < block + 66; run += 8) {
      const std::array indices{run[0], run[2], run[4], run[6]};
      const auto signs = [&](int vector) { return with_eighth_sign(run[2 * vector + 1] >> 1); };
      to = write_run<Iq2Xs>(indices.data(), signs, to);
    }
  }
  static void scales(const Byte* block, Byte* to) {
    std::array<Byte, 4> high{};
    for (int i = 0; i < 32; ++i) high[i / 8] |= (block[3 + 2 * i] & 1) << i % 8;
    Headers<Iq2Xs>(block, to).split(16, high.data(), 4).split(32, block + 66, 8);
  }
};

/// [d][the indices' low bytes], then their 8 bytes of high bits at `kHighAt`, a byte of signs for
/// each vector at `kSignsAt`, and a nibble of each s at `kScalesAt`
template <class Codec, int kHighAt, int kSignsAt, int kScalesAt>
struct SReader : CodecReader<Codec> {
  static void codes(const Byte* block, Byte* to) {
    for (std::ptrdiff_t run = 0; run < 8; ++run) {
      const auto signs = [&](int vector) { return block[kSignsAt + 4 * run + vector]; };
      to = write_run<Codec>(block + 2 + run * Codec::Code::kRunIndices, signs, to);
    }
  }
  static void scales(const Byte* block, Byte* to) {
    constexpr SuperBlock kBlock = Codec::kSuperBlock;
    Headers<Codec>(block, to)
        .split(kBlock.scales_at, block + kScalesAt, kBlock.sub_blocks())
        .split(kBlock.indices_at, block + kHighAt, 8);
  }
};

/// These are in the order of `kTypes`.
using Readers =
    TypeList<PlainReader<4, false>, PlainReader<4, true>, PlainReader<5, false>,
             PlainReader<5, true>, PlainReader<8, false>, Q2KReader, Q3KReader, Q4KReader<Q4K>,
             Q4KReader<Q5K>, Q6KReader, XxsReader<Iq2Xxs, 6, 8>, Iq2XsReader,
             XxsReader<Iq3Xxs, 66, 4>, TableReader<Iq4Nl, 2>, SReader<Iq3S, 66, 74, 106>,
             SReader<Iq2S, 66, 34, 74>, Iq4XsReader, TableReader<Mxfp4, 1>>;

}  // namespace switchglu::ggml
