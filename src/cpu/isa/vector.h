#pragma once

// The vector layer: the compiler's own vectors, and a `Simd` type for what they cannot say well.
//
// kLanes                floats in a vector
// kRegisters            vector registers
// fma(a, b, c)          a * b + c
// extend(p)             kLanes 8- or 16-bit integers, each in a word
// widen(p)              kLanes Float16, or finite E4M3 times kE4M3Factor, as floats
// narrow(floats)        the bits of their nearest Float16
// level(t, words, i)    the byte of table t that each word's nibble i picks, times kLevelFactor
// look_up_halves<n>(p, indices)   optional: formats/grid.h's, in a table of n entries
//
// Each instruction set defines its `Simd` in an unnamed namespace, and every kernel is a template
// over it. No kernel therefore has a symbol that the linker could share between two of them.

#include <cstdint>

#include "core/floats.h"

namespace switchglu::cpu {

template <class T, int kLanes>
struct VectorOf {
  using Type [[gnu::vector_size(sizeof(T) * kLanes)]] = T;
};

template <class T, int kLanes>
using Vector = typename VectorOf<T, kLanes>::Type;  // NOLINT(*-redundant-typename): Clang 14

template <class Simd>
using Floats = Vector<float, Simd::kLanes>;
template <class Simd>
using Words = Vector<std::uint32_t, Simd::kLanes>;

using ByteTable = Vector<std::int8_t, 16>;

/// The same integer, which the optimiser no longer knows: it cannot keep what was read at this
/// index in a register, nor derive other indices from it.
template <class T>
SWITCHGLU_INLINE T opaque(T value) {
  asm volatile("" : "+r"(value));
  return value;
}

template <class Simd>
SWITCHGLU_INLINE Floats<Simd> load(const float* from) {
  return load_unaligned<Floats<Simd>>(from);
}

template <class Simd>
SWITCHGLU_INLINE void store(float* to, Floats<Simd> values) {
  // Unlike memcpy, a store of floats tells the compiler that it changes no pointer or count.
  using Unaligned [[gnu::aligned(alignof(float))]] = Floats<Simd>;
  *reinterpret_cast<Unaligned*>(to) = values;
}

template <class Simd>
SWITCHGLU_INLINE Floats<Simd> broadcast(float value) {
  return value - Floats<Simd>{};  // adding would have to be done, for the sake of -0
}

template <class Simd>
SWITCHGLU_INLINE float sum_lanes(Floats<Simd> values) {
  for (int half = Simd::kLanes / 2; half > 0; half /= 2) {
    for (int lane = 0; lane < half; ++lane) values[lane] += values[lane + half];
  }
  return values[0];
}

/// Returns the floats with these bits.
template <class Simd>
SWITCHGLU_INLINE Floats<Simd> from_bits(Words<Simd> bits) {
  return reinterpret_cast<Floats<Simd>>(bits);
}

/// The floats with these values, read as signed: only that conversion is one instruction anywhere.
template <class Simd>
SWITCHGLU_INLINE Floats<Simd> from_integers(Words<Simd> integers) {
  using Signed = Vector<std::int32_t, Simd::kLanes>;
  return __builtin_convertvector(reinterpret_cast<Signed>(integers), Floats<Simd>);
}

/// `to_float` of a vector of `T`, at any alignment.
template <class Simd, class T>
SWITCHGLU_INLINE Floats<Simd> load_as_floats(const void* from) {
  constexpr DType kType = kDTypeOf<T>;
  if constexpr (kType == DType::kFloat32) {
    return load_unaligned<Floats<Simd>>(from);
  } else if constexpr (kType == DType::kFloat16) {
    return Simd::widen(static_cast<const Float16*>(from));
  } else if constexpr (kType == DType::kBFloat16) {
    return from_bits<Simd>(Simd::extend(static_cast<const std::uint16_t*>(from)) << 16);
  } else if constexpr (kType == DType::kE4M3) {
    const Words<Simd> bits = Simd::extend(static_cast<const std::uint8_t*>(from));
    const Floats<Simd> finite = Simd::widen(static_cast<const E4M3*>(from)) / Simd::kE4M3Factor;
    return (bits & 0x7F) == 0x7F ? from_bits<Simd>(Words<Simd>{} + kNanBits) : finite;
  } else {
    static_assert(kType == DType::kE8M0);
    // The first mantissa bit turns exponent 0 into 2^-127, and infinity into NaN.
    const Words<Simd> bits = Simd::extend(static_cast<const std::uint8_t*>(from));
    return from_bits<Simd>(((bits + 1) & 0xFE) == 0 ? (bits << 23) | (1U << 22) : bits << 23);
  }
}

/// `from_float` of a vector, stored at any alignment.
template <class Simd, class T>
SWITCHGLU_INLINE void store_as(T* to, Floats<Simd> values) {
  if constexpr (kDTypeOf<T> == DType::kFloat32) {
    store<Simd>(to, values);
  } else if constexpr (kDTypeOf<T> == DType::kFloat16) {
    const auto halves = Simd::narrow(values);
    memcpy(to, &halves, sizeof halves);
  } else {
    const auto bits = reinterpret_cast<Words<Simd>>(values);
    const Words<Simd> rounded = bits + 0x7FFF + ((bits >> 16) & 1);
    // NOLINTNEXTLINE(misc-redundant-expression): it finds NaN
    const Words<Simd> kept = (values == values ? rounded : Words<Simd>{} + kNanBits) >> 16;
    const auto halves = __builtin_convertvector(kept, Vector<std::uint16_t, Simd::kLanes>);
    memcpy(to, &halves, sizeof halves);
  }
}

}  // namespace switchglu::cpu
