#pragma once

// The floating-point types that activations and scales are stored in, and their conversions.

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>

#include "core/common.h"
#include "switchglu/tensor.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace switchglu {

/// Reads a `T` at any alignment.
template <class T>
SWITCHGLU_INLINE T load_unaligned(const void* from) {
  T value;
  memcpy(&value, from, sizeof value);
  return value;
}

SWITCHGLU_INLINE float float_from_bits(std::uint32_t bits) { return load_unaligned<float>(&bits); }
SWITCHGLU_INLINE std::uint32_t bits_of(float value) {
  return load_unaligned<std::uint32_t>(&value);
}

/// Keys are in the order of their values, with NaN on top, and none is 0.
SWITCHGLU_INLINE std::uint32_t ordered_key(float value) {
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t ordered = value < 0 ? ~bits : bits | 1U << 31;
  return std::isnan(value) ? ~0U : ordered;
}

/// Returns the value of a sign, exponent and mantissa of the given widths, with subnormals and with
/// every exponent finite.
template <int kExponent, int kMantissa>
SWITCHGLU_INLINE float finite_minifloat(std::uint32_t code) {
  constexpr std::uint32_t kBias = (1U << (kExponent - 1)) - 1;
  constexpr std::uint32_t kSign = 1U << (kExponent + kMantissa);
  const std::uint32_t magnitude = code & (kSign - 1);
  // Subnormals go through an integer, so they survive a process that flushes float32's own.
  const float value =
      magnitude < (1U << kMantissa)
          ? static_cast<float>(magnitude) * float_from_bits((128 - kBias - kMantissa) << 23)
          : float_from_bits((magnitude << (23 - kMantissa)) + ((127 - kBias) << 23));
  return (code & kSign) != 0 ? -value : value;
}

struct BFloat16 {
  std::uint16_t bits;
};
struct Float16 {
  std::uint16_t bits;
};
struct E4M3 {
  std::uint8_t bits;
};
struct E8M0 {
  std::uint8_t bits;
};

inline constexpr std::uint32_t kInfinityBits = 0x7F800000;
inline constexpr std::uint32_t kNanBits = 0x7FC00000;

SWITCHGLU_INLINE float to_float(float value) { return value; }

SWITCHGLU_INLINE float to_float(BFloat16 value) {
  return float_from_bits(std::uint32_t{value.bits} << 16);
}

SWITCHGLU_INLINE float to_float(Float16 value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  const std::uint32_t bits = value.bits;
  if ((bits & 0x7C00) != 0x7C00) return finite_minifloat<5, 10>(bits);
  return float_from_bits(((bits & 0x8000) << 16) | kInfinityBits | ((bits & 0x3FF) << 13));
#endif
}

SWITCHGLU_INLINE float to_float(E4M3 value) {
  return (value.bits & 0x7F) == 0x7F ? float_from_bits(kNanBits)
                                     : finite_minifloat<4, 3>(value.bits);
}

SWITCHGLU_INLINE float to_float(E8M0 value) {
  if (value.bits == 0xFF) return float_from_bits(kNanBits);
  return float_from_bits(value.bits == 0 ? 1U << 22 : std::uint32_t{value.bits} << 23);
}

/// Rounds to nearest, ties to even.
template <class T>
SWITCHGLU_INLINE T from_float(float value);

template <>
SWITCHGLU_INLINE float from_float<float>(float value) {
  return value;
}

template <>
SWITCHGLU_INLINE BFloat16 from_float<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  const std::uint32_t bits = bits_of(value);
  const std::uint32_t rounded = bits + 0x7FFF + ((bits >> 16) & 1);
  const bool is_nan = (bits & 0x7FFFFFFF) > kInfinityBits;
  return {static_cast<std::uint16_t>((is_nan ? kNanBits : rounded) >> 16)};
#endif
}

template <>
SWITCHGLU_INLINE Float16 from_float<Float16>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  const std::uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
  std::uint32_t half = 0x7C00;
  if (magnitude > kInfinityBits) {
    half = 0x7E00;
  } else if (magnitude < bits_of(0x1p-14F)) {
    // The last place of 0.5 is float16's smallest subnormal, so the addition does the rounding.
    half = bits_of(float_from_bits(magnitude) + 0.5F) - bits_of(0.5F);
  } else if (magnitude < bits_of(0x1p16F)) {
    half = (magnitude - ((127U - 15) << 23) + 0xFFF + ((magnitude >> 13) & 1)) >> 13;
  }
  return {static_cast<std::uint16_t>(((bits_of(value) >> 16) & 0x8000) | half)};
#endif
}

template <class T>
inline constexpr DType kDTypeOf = DType::kFloat32;
template <>
inline constexpr DType kDTypeOf<Float16> = DType::kFloat16;
template <>
inline constexpr DType kDTypeOf<BFloat16> = DType::kBFloat16;
template <>
inline constexpr DType kDTypeOf<E4M3> = DType::kE4M3;
template <>
inline constexpr DType kDTypeOf<E8M0> = DType::kE8M0;

/// The types that activations, scores and learned biases may have.
inline constexpr std::array kFloatTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

constexpr bool is_float(DType dtype) {
  return dtype == DType::kFloat32 || dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

/// Calls `visitor(T{})` with the type that `dtype`, which `is_float`, stands for.
template <class Visitor>
SWITCHGLU_INLINE decltype(auto) visit_float(DType dtype, const Visitor& visitor) {
  if (dtype == DType::kBFloat16) return visitor(BFloat16{});
  if (dtype == DType::kFloat16) return visitor(Float16{});
  return visitor(float{});
}

/// Element `index` of an array of any floating-point type, at any alignment.
SWITCHGLU_INLINE float read_float(const void* array, DType dtype, std::int64_t index) {
  const auto* bytes = static_cast<const std::byte*>(array);
  switch (dtype) {
    case DType::kBFloat16: return to_float(load_unaligned<BFloat16>(bytes + 2 * index));
    case DType::kFloat16: return to_float(load_unaligned<Float16>(bytes + 2 * index));
    case DType::kE4M3: return to_float(load_unaligned<E4M3>(bytes + index));
    case DType::kE8M0: return to_float(load_unaligned<E8M0>(bytes + index));
    default: return load_unaligned<float>(bytes + 4 * index);
  }
}

/// Stores `value` as element `index` of an aligned array whose type `is_float`.
SWITCHGLU_INLINE void write_float(void* array, DType dtype, std::int64_t index, float value) {
  visit_float(dtype, [&]<class T>(T) { static_cast<T*>(array)[index] = from_float<T>(value); });
}

}  // namespace switchglu
