#include "bench/array.h"

#include <algorithm>
#include <cstring>

#include "bench/machine.h"
#include "core/floats.h"

namespace switchglu::bench {
namespace {

constexpr std::size_t kGuardBytes = 256;
constexpr std::byte kPoison{0xFF};  // NaN in every floating-point type

}  // namespace

Array::Array(Device device, DType dtype, const Shape& shape, std::size_t skew)
    : view_{nullptr, dtype, shape, device} {
  const std::size_t front = kGuardBytes + skew * size_of(dtype);
  const std::size_t bytes = front + view_.bytes() + kGuardBytes;
  memory_ = allocate(device, bytes);
  machine_for(device).fill(memory_.get(), kPoison, bytes);
  view_.data = static_cast<std::byte*>(memory_.get()) + front;
}

void Array::write(std::span<const float> values) {
  std::vector<std::byte> bytes(view_.bytes());
  for (std::int64_t i = 0; i < std::ssize(values); ++i) {
    write_float(bytes.data(), view_.dtype, i, values[i]);
  }
  write_bytes(bytes.data());
}

void Array::write(std::span<const std::int64_t> values) {
  const std::size_t size = size_of(view_.dtype);
  std::vector<std::byte> bytes(view_.bytes());
  for (std::size_t i = 0; i < values.size(); ++i) std::memcpy(&bytes[i * size], &values[i], size);
  write_bytes(bytes.data());
}

void Array::write_bytes(const void* bytes) {
  machine_for(view_.device).copy(data(), bytes, view_.bytes());
}

std::vector<std::int64_t> Array::read_ints() const {
  std::vector<std::int32_t> values(view_.shape.elements());
  machine_for(view_.device).copy(values.data(), data(), view_.bytes());
  return {values.begin(), values.end()};
}

std::vector<double> Array::read(std::int64_t first, std::int64_t count) const {
  const std::size_t size = size_of(view_.dtype);
  std::vector<std::byte> bytes(count * size);
  machine_for(view_.device).copy(bytes.data(), data() + first * size, bytes.size());
  std::vector<double> values(count);
  for (std::int64_t i = 0; i < count; ++i) values[i] = read_float(bytes.data(), view_.dtype, i);
  return values;
}

void Array::poison() { machine_for(view_.device).fill(data(), kPoison, view_.bytes()); }

bool Array::guards_intact() const {
  std::vector<std::byte> guards(2 * kGuardBytes);
  Machine& machine = machine_for(view_.device);
  machine.copy(guards.data(), data() - kGuardBytes, kGuardBytes);
  machine.copy(guards.data() + kGuardBytes, data() + view_.bytes(), kGuardBytes);
  return std::count(guards.begin(), guards.end(), kPoison) == std::ssize(guards);
}

}  // namespace switchglu::bench
