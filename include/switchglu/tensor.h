#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>

#include "switchglu/device.h"

namespace switchglu {

enum class DType : std::uint8_t {
  kFloat32,
  kFloat16,
  kBFloat16,
  kE4M3,
  kE8M0,
  kUInt8,
  kInt32,
  kUInt32,
  kInt64,
  kUInt64,
  kInt8,
};

/// Bytes in one element.
constexpr std::size_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kE4M3:
    case DType::kE8M0:
    case DType::kInt8:
    case DType::kUInt8: return 1;
    case DType::kFloat16:
    case DType::kBFloat16: return 2;
    case DType::kFloat32:
    case DType::kInt32:
    case DType::kUInt32: return 4;
    case DType::kInt64:
    case DType::kUInt64: return 8;
  }
  return 0;
}

/// Returns the name that NumPy and PyTorch use, such as "bfloat16".
std::string_view to_string(DType dtype);

/// A tensor's extents, held inline so that making a view never allocates.
class Shape {
 public:
  static constexpr int kMaxRank = 8;

  Shape() = default;
  Shape(std::initializer_list<std::int64_t> extents);

  /// Adds a last dimension. Refuses a negative extent, a ninth dimension, or 2^56 elements.
  void push_back(std::int64_t extent);

  [[nodiscard]] int rank() const { return rank_; }
  [[nodiscard]] std::int64_t elements() const;
  /// A negative axis counts from the end.
  std::int64_t operator[](int axis) const {
    return extents_[static_cast<std::size_t>(axis < 0 ? axis + rank_ : axis)];
  }
  [[nodiscard]] const std::int64_t* begin() const { return extents_.data(); }
  [[nodiscard]] const std::int64_t* end() const { return extents_.data() + rank_; }

  friend bool operator==(const Shape&, const Shape&) = default;

 private:
  std::array<std::int64_t, kMaxRank> extents_{};
  int rank_ = 0;
};

/// Such as "[4, 128]".
std::string to_string(const Shape& shape);

/// Contiguous, row-major elements that somebody else owns.
template <class Void>
struct BasicTensorView {
  Void* data = nullptr;
  DType dtype = DType::kFloat32;
  Shape shape = {};
  Device device = {};

  [[nodiscard]] std::size_t bytes() const {
    return static_cast<std::size_t>(shape.elements()) * size_of(dtype);
  }
};

using TensorView = BasicTensorView<const void>;
using MutableTensorView = BasicTensorView<void>;

}  // namespace switchglu
