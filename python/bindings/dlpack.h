#pragma once

// The binary interface of DLPack 1's table of C functions, which an array type may publish as
// `__dlpack_c_exchange_api__`. Through it a tensor is read in nanoseconds, without linking to its
// library. Each function returns 0 on success.

#include <nanobind/ndarray.h>

#include <cstdint>

namespace switchglu::python::dlpack {

using Tensor = nanobind::dlpack::dltensor;

inline constexpr std::uint32_t kMajorVersion = 1;
inline constexpr std::int32_t kCpu = 1;
inline constexpr std::int32_t kCuda = 2;

enum Code : std::uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kE4M3 = 10, kE8M0 = 14 };

struct Exchange {
  struct {
    std::uint32_t major, minor;
  } version;
  const void* older;
  const void* allocate;
  const void* export_owned;
  const void* import_owned;
  /// Sets a Python error on failure. It may be null.
  int (*borrow)(void* object, Tensor* out);
  int (*current_stream)(std::int32_t device_type, std::int32_t device_id, void** out);
};

}  // namespace switchglu::python::dlpack
