// AVX-512 with byte instructions and integer dot products.

#include "cpu/gemm/int8.h"
#include "cpu/isa/avx512.h"

namespace switchglu::cpu {
namespace {

struct Vnni : Avx512 {
  static constexpr int kDigitBits = 8;
  static constexpr int kMicroRows = kBlockRows;
  static constexpr int kMicroTokens = 2;
  static constexpr int kInt8Tokens = 6;

  using Sums = Words;

  static Sums dot(Sums sums, Words a, Words b) {
    // GCC 12 copies the sums before and after the intrinsic.
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }

  static Floats total(const Sums (&sums)[fixed_point::kDigits]) {
    const Floats low = from_integers<Vnni>(sums[0] + (sums[1] << kDigitBits));
    return fma(from_integers<Vnni>(sums[2]), broadcast<Vnni>(1 << 2 * kDigitBits), low);
  }

  static Words widen_sums(Sums sums) { return sums; }

  /// One permutation picks among 64 entries, and each further bit of an index between two results.
  /// That is several times as quick as gathering.
  template <int kEntries>
  SWITCHGLU_INLINE static Words look_up_halves(const std::uint16_t* table, Words indices) {
    const auto at = reinterpret_cast<__m512i>(indices);
    if constexpr (kEntries == 64) {
      return reinterpret_cast<Words>(
          _mm512_permutex2var_epi16(_mm512_load_si512(table), at, _mm512_load_si512(table + 32)));
    } else {
      return reinterpret_cast<Words>(_mm512_mask_blend_epi16(
          _mm512_test_epi16_mask(at, _mm512_set1_epi16(kEntries / 2)),
          reinterpret_cast<__m512i>(look_up_halves<kEntries / 2>(table, indices)),
          reinterpret_cast<__m512i>(look_up_halves<kEntries / 2>(table + kEntries / 2, indices))));
    }
  }

  static Words look_up(ByteTable table, Words bytes) {
    return reinterpret_cast<Words>(
        _mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(kAll, reinterpret_cast<__m128i>(table)),
                            reinterpret_cast<__m512i>(bytes)));
  }
};

}  // namespace

constinit const CodecTable vnni_fixed_point_codecs = fixed_point::make_table<Vnni>(Codecs{});
constinit const CodecTable vnni_int8_codecs = int8::make_table<Vnni>(Codecs{});

}  // namespace switchglu::cpu
