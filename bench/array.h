#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "switchglu/tensor.h"

namespace switchglu::bench {

/// A tensor that owns its memory, on any device. It starts as NaN and lies between two guard
/// regions, so a kernel that skips an element, or writes outside, is found out.
class Array {
 public:
  /// `skew` moves the data that many elements off its usual alignment.
  Array(Device device, DType dtype, const Shape& shape, std::size_t skew = 0);

  /// Converts to the array's type. Both wait for the device.
  void write(std::span<const float> values);
  void write(std::span<const std::int64_t> values);
  /// Elements of the array's type, from host memory.
  void write_bytes(const void* bytes);
  [[nodiscard]] std::vector<std::int64_t> read_ints() const;  ///< of an int32 array
  /// Floating-point elements from `first` on.
  [[nodiscard]] std::vector<double> read(std::int64_t first, std::int64_t count) const;
  [[nodiscard]] std::vector<double> read() const { return read(0, view_.shape.elements()); }

  /// Makes every element NaN again.
  void poison();
  [[nodiscard]] bool guards_intact() const;

  [[nodiscard]] const MutableTensorView& mutable_view() const { return view_; }
  [[nodiscard]] TensorView view() const {
    return {view_.data, view_.dtype, view_.shape, view_.device};
  }

 private:
  [[nodiscard]] std::byte* data() const { return static_cast<std::byte*>(view_.data); }

  MutableTensorView view_;
  std::shared_ptr<void> memory_;
};

}  // namespace switchglu::bench
