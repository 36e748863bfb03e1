#pragma once

// AVX-512 Foundation, beside everything in AVX2.

#include <immintrin.h>

#include "cpu/isa/vector.h"

namespace switchglu::cpu {
namespace {  // NOLINT(*-anonymous-namespace-in-header): see isa/vector.h

struct Avx512 {
  static constexpr int kLanes = 16;
  static constexpr int kRegisters = 32;
  static constexpr float kE4M3Factor = 0x1p-8F;
  static constexpr float kLevelFactor = 1;
  /// The masked forms compile to the plain ones, on which GCC 12 warns of an uninitialised value.
  static constexpr __mmask16 kAll = 0xFFFF;

  using Floats = Vector<float, kLanes>;
  using Words = Vector<std::uint32_t, kLanes>;

  static Floats fma(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

  static Words extend(const std::uint8_t* from) {
    return reinterpret_cast<Words>(_mm512_maskz_cvtepu8_epi32(kAll, load_unaligned<__m128i>(from)));
  }

  static Words extend(const std::uint16_t* from) {
    return reinterpret_cast<Words>(
        _mm512_maskz_cvtepu16_epi32(kAll, load_unaligned<__m256i>(from)));
  }

  static Floats widen(const Float16* from) {
    return _mm512_maskz_cvtph_ps(kAll, load_unaligned<__m256i>(from));
  }

  static __m256i narrow(Floats values) {
    return _mm512_maskz_cvtps_ph(kAll, values, _MM_FROUND_TO_NEAREST_INT);
  }

  /// Moves the fields to their places in a float16, whose conversion knows about subnormals.
  static Floats widen(const E4M3* from) {
    const __m256i shifted =
        _mm256_slli_epi16(_mm256_cvtepi8_epi16(load_unaligned<__m128i>(from)), 7);
    return _mm512_maskz_cvtph_ps(kAll, _mm256_andnot_si256(_mm256_set1_epi16(0x4000), shifted));
  }

  /// The permutation reads only the low four bits of each index.
  static Floats level(ByteTable table, Words words, int i) {
    Floats values{};
#pragma GCC unroll 16
    for (int code = 0; code < kLanes; ++code) values[code] = table[code];
    return _mm512_maskz_permutexvar_ps(kAll, reinterpret_cast<__m512i>(words >> (4 * i)), values);
  }
};

}  // namespace

}  // namespace switchglu::cpu
