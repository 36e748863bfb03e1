// AVX2 with FMA and F16C.

#include <immintrin.h>

#include "cpu/gemm/int8.h"
#include "cpu/isa/table.h"

namespace switchglu::cpu {
namespace {

struct Avx2 {
  static constexpr int kLanes = 8;
  static constexpr int kRegisters = 16;
  static constexpr float kE4M3Factor = 0x1p-8F;
  static constexpr float kLevelFactor = 0x1p24F;

  using Floats = Vector<float, kLanes>;
  using Words = Vector<std::uint32_t, kLanes>;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

  static Words extend(const std::uint8_t* from) {
    return reinterpret_cast<Words>(_mm256_cvtepu8_epi32(_mm_loadu_si64(from)));
  }

  static Words extend(const std::uint16_t* from) {
    return reinterpret_cast<Words>(_mm256_cvtepu16_epi32(load_unaligned<__m128i>(from)));
  }

  static Floats widen(const Float16* from) {
    return _mm256_cvtph_ps(load_unaligned<__m128i>(from));
  }

  static __m128i narrow(Floats values) {
    return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  }

  /// Moves the fields to their places in a float16, whose conversion knows about subnormals.
  static Floats widen(const E4M3* from) {
    const __m128i shifted = _mm_slli_epi16(_mm_cvtepi8_epi16(_mm_loadu_si64(from)), 7);
    return _mm256_cvtph_ps(_mm_andnot_si128(_mm_set1_epi16(0x4000), shifted));
  }

  static Words look_up(ByteTable table, Words bytes) {
    return reinterpret_cast<Words>(
        _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(reinterpret_cast<__m128i>(table)),
                            reinterpret_cast<__m256i>(bytes)));
  }

  /// One shuffle looks up four of a word's codes. Another moves the wanted byte to the top of the
  /// word.
  static Floats level(ByteTable table, Words words, int i) {
    const auto bytes = reinterpret_cast<__m256i>(look_up(table, words >> i % 2 * 4 & 0x0F0F0F0F));
    const Words to_top = ((Words{0, 4, 8, 12, 0, 4, 8, 12} + i / 2) << 24) | 0x808080;
    return _mm256_cvtepi32_ps(_mm256_shuffle_epi8(bytes, reinterpret_cast<__m256i>(to_top)));
  }
};

/// Neighbouring products are added in 16 bits, and stay there until a span ends.
struct Avx2Integers : Avx2 {
  static constexpr int kDigitBits = 7;
  static constexpr int kMicroRows = kTileRows;
  static constexpr int kMicroTokens = 1;
  static constexpr int kInt8Tokens = 5;

  using Sums = Vector<std::int16_t, 2 * kLanes>;

  static Sums dot(Sums sums, Words a, Words b) {
    sums += reinterpret_cast<Sums>(
        _mm256_maddubs_epi16(reinterpret_cast<__m256i>(a), reinterpret_cast<__m256i>(b)));
    // Or GCC puts the additions off, and keeps the products in registers and the sums on the stack.
    asm("" : "+x"(sums));
    return sums;
  }

  static Floats total(const Sums (&sums)[fixed_point::kDigits]) {
    Words sum{};
#pragma GCC unroll 3
    for (int digit = 0; digit < fixed_point::kDigits; ++digit) {
      const __m256i weight = _mm256_set1_epi16(static_cast<std::int16_t>(1 << digit * kDigitBits));
      sum += reinterpret_cast<Words>(
          _mm256_madd_epi16(reinterpret_cast<__m256i>(sums[digit]), weight));
    }
    return from_integers<Avx2>(sum);
  }

  static Words widen_sums(Sums sums) {
    return reinterpret_cast<Words>(
        _mm256_madd_epi16(reinterpret_cast<__m256i>(sums), _mm256_set1_epi16(1)));
  }
};

}  // namespace

constinit const Kernels avx2_kernels = make_kernels<Avx2>(Codecs{});
constinit const CodecTable avx2_fixed_point_codecs =
    fixed_point::make_table<Avx2Integers>(Codecs{});
constinit const CodecTable avx2_int8_codecs = int8::make_table<Avx2Integers>(Codecs{});

}  // namespace switchglu::cpu
