#include "switchglu/tensor.h"

#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <numeric>

#include "core/refuse.h"

namespace switchglu {

std::string_view to_string(DType dtype) {
  switch (dtype) {
    case DType::kFloat32: return "float32";
    case DType::kFloat16: return "float16";
    case DType::kBFloat16: return "bfloat16";
    case DType::kE4M3: return "float8_e4m3fn";
    case DType::kE8M0: return "float8_e8m0fnu";
    case DType::kInt8: return "int8";
    case DType::kUInt8: return "uint8";
    case DType::kInt32: return "int32";
    case DType::kUInt32: return "uint32";
    case DType::kInt64: return "int64";
    case DType::kUInt64: return "uint64";
  }
  return "unknown";
}

Shape::Shape(std::initializer_list<std::int64_t> extents) {
  for (const std::int64_t extent : extents) push_back(extent);
}

void Shape::push_back(std::int64_t extent) {
  if (rank_ == kMaxRank) refuse("a tensor may have at most {} dimensions", kMaxRank);
  // Zero extents count as one here, so that no partial product of a shape can overflow either.
  std::int64_t room = (std::int64_t{1} << 56) - 1;
  for (const std::int64_t earlier : *this) room /= std::max<std::int64_t>(earlier, 1);
  if (extent < 0 || extent > room) {
    refuse("extent {} after {} is negative or too large", extent, to_string(*this));
  }
  extents_[static_cast<std::size_t>(rank_++)] = extent;
}

std::int64_t Shape::elements() const {
  return std::accumulate(begin(), end(), std::int64_t{1}, std::multiplies<>());
}

std::string to_string(const Shape& shape) { return fmt::format("[{}]", fmt::join(shape, ", ")); }

}  // namespace switchglu
