#include "checkpoint/finite.h"

#include <algorithm>
#include <cstdint>
#include <optional>

#include "core/floats.h"
#include "core/refuse.h"

namespace switchglu {
namespace {

/// The first word that has all of `mask`'s bits set.
template <class Word>
std::optional<std::size_t> find_masked(const TensorView& tensor, Word mask) {
  const auto* bytes = static_cast<const std::byte*>(tensor.data);
  const auto matches = [&](std::size_t i) {
    return static_cast<Word>(load_unaligned<Word>(bytes + i * sizeof(Word)) & mask) == mask;
  };
  // Only a loop without an exit vectorises, so the search looks closer only at a block with a hit.
  constexpr std::size_t kBlock = 4096;
  const std::size_t count = tensor.bytes() / sizeof(Word);
  for (std::size_t first = 0; first < count; first += kBlock) {
    const std::size_t last = std::min(first + kBlock, count);
    Word hit = 0;
#pragma omp simd reduction(| : hit)
    for (std::size_t i = first; i < last; ++i) hit |= static_cast<Word>(matches(i));
    if (hit == 0) continue;
    while (!matches(first)) ++first;
    return first;
  }
  return std::nullopt;
}

std::optional<std::size_t> find_non_finite(const TensorView& tensor, DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return find_masked<std::uint32_t>(tensor, kInfinityBits);
    case DType::kBFloat16: return find_masked<std::uint16_t>(tensor, kInfinityBits >> 16);
    case DType::kFloat16: return find_masked<std::uint16_t>(tensor, 0x7C00);
    case DType::kE4M3: return find_masked<std::uint8_t>(tensor, 0x7F);
    case DType::kE8M0: return find_masked<std::uint8_t>(tensor, 0xFF);
    default: return std::nullopt;
  }
}

}  // namespace

void check_finite(std::string_view name, const TensorView& tensor, DType dtype, std::size_t first) {
  if (const auto index = find_non_finite(tensor, dtype)) {
    refuse("{} holds {} at {} element {}: expected finite values", name,
           read_float(tensor.data, dtype, static_cast<std::int64_t>(*index)), to_string(dtype),
           first + *index);
  }
}

bool has_huge(const void* values, DType dtype, std::int64_t count) {
  constexpr std::uint32_t kTopExponentBits = 0x78000000;
  const TensorView tensor{values, dtype, {count}};
  if (dtype == DType::kFloat32) return find_masked(tensor, kTopExponentBits).has_value();
  return dtype == DType::kBFloat16 &&
         find_masked<std::uint16_t>(tensor, kTopExponentBits >> 16).has_value();
}

}  // namespace switchglu
